// torch.classes.cgx.Strategy, which holds a run's settings and statistics, and the _Replica that it makes of
// each model.

#include <ATen/ATen.h>
#include <torch/library.h>

#include <algorithm>
#include <array>

#include "ops/c10d/bindings.h"
#include "ops/group/work.h"
#include "strategy/replicas/outer_optimizer.h"

namespace cgx::strategy {
namespace {

constexpr std::int64_t kCheckpointVersion = 3;

bool asks_for_mpi(const std::string& transport) {
  TORCH_CHECK_VALUE(transport == "auto" || transport == "mpi", "transport must be 'auto' or 'mpi', got '",
                    transport, "'");
  return transport == "mpi";
}

// `module` is what the shim calls the module that holds the parameter.
Kind kind_of(const at::Tensor& parameter, const std::string& module) {
  if (module == "ignored" || !parameter.requires_grad()) return Kind::kAbsent;
  return module == "sparse embedding" ? Kind::kSparse : Kind::kDense;
}

// A parameter's name, the parameter, and its module. A tied parameter has several uses.
using Use = std::tuple<std::string, at::Tensor, std::string>;

std::vector<NamedParameter> merge_tied(const std::vector<Use>& uses) {
  constexpr std::array kPrecedence = {Kind::kDense, Kind::kSparse, Kind::kAbsent};
  std::vector<NamedParameter> merged;
  std::unordered_map<const c10::TensorImpl*, std::size_t> places;
  for (const auto& [name, parameter, module] : uses) {
    const auto [place, is_new] = places.emplace(parameter.unsafeGetTensorImpl(), merged.size());
    if (is_new) merged.push_back({{}, parameter, Kind::kAbsent});
    NamedParameter& named = merged[place->second];
    named.names.push_back(name);
    named.kind = *std::ranges::find_first_of(kPrecedence, std::array{named.kind, kind_of(parameter, module)});
  }
  return merged;
}

// For torch's Python reducer, which has no buckets: averages one gradient in place, as a bucket of its own.
void reduce_gradient(const c10::intrusive_ptr<Replica>& replica, const at::Tensor& gradient,
                     const at::Tensor& parameter, std::int64_t index) {
  const at::NoGradGuard no_grad;
  // As in DDP's buckets, values lie in the order that the parameter's do, and complex ones are pairs.
  at::Tensor copy = gradient.is_sparse() ? gradient : at::empty_like(parameter, gradient.options());
  copy.copy_(gradient);
  at::Tensor bucket = copy.is_sparse() ? copy : copy.as_strided({copy.numel()}, {1});
  if (bucket.is_complex()) bucket = at::view_as_real(bucket).flatten();
  const group::WorkPtr work = replica->reduce(bucket, {parameter}, index, false);
  const group::ObservedWait observed;
  work->getFuture()->waitAndThrow();
  gradient.copy_(copy);
}

class Strategy final : public torch::CustomClassHolder {
 public:
  // CgxStrategy's, in order, with `layers` as its keys and its values, and last whether `bits` is "auto".
  using Arguments =
      std::tuple<std::optional<std::int64_t>, std::string, std::optional<std::int64_t>, std::int64_t,
                 std::vector<std::string>, std::vector<std::int64_t>, std::string, bool>;

  explicit Strategy(Arguments arguments) : arguments_(std::move(arguments)), first_(run_for(arguments_)) {
    restart();
  }

  const Arguments& arguments() const { return arguments_; }

  // Forgets the models, the step and the statistics.
  void restart() {
    run_ = std::make_shared<Run>(Run{first_.rules, first_.asks_for_mpi, first_.chooses_bits});
  }

  c10::intrusive_ptr<Replica> bind(const c10::intrusive_ptr<c10d::ProcessGroup>& process_group,
                                   const std::vector<Use>& uses,
                                   const std::tuple<std::int64_t, std::int64_t, bool>& wrapping,
                                   const std::optional<c10::intrusive_ptr<Replica>>& earlier) {
    std::shared_ptr<group::Group> group = adapter::group_of(*process_group);
    if (run_->asks_for_mpi) group->start_mpi();
    return c10::make_intrusive<Replica>(
        run_, std::move(group), merge_tied(uses),
        Wrapping{std::get<0>(wrapping), std::get<1>(wrapping), std::get<2>(wrapping)},
        earlier ? earlier->get() : nullptr);
  }

  void check_patterns() const {
    group::with_torch_errors([&] { run_->rules.check_patterns(run_->names); });
  }

  // The Trainer says which step it is at, before each batch. Fabric counts none, and says when one is over.
  void follow_step(std::int64_t step) {
    if (step != run_->step) begin_step(step);
  }
  void end_step() { begin_step(run_->step + 1); }
  void ignore_steps() { run_->ignores_steps = true; }

  std::int64_t step() const { return run_->step; }

  // Refuses a checkpoint's entry that it cannot read.
  void resume(std::int64_t version, std::optional<std::int64_t> step) {
    TORCH_CHECK_VALUE(version <= kCheckpointVersion, "the checkpoint's 'lightning_cgx' entry has version ",
                      version, ", and this lightning-cgx reads up to ", kCheckpointVersion,
                      ". Upgrade it, or delete that entry");
    TORCH_CHECK_VALUE(step, "the checkpoint's 'lightning_cgx' entry has no step. Delete that entry");
    begin_step(*step);
  }

  // What bits="auto" has chosen, with a step's seconds on the link then.
  std::optional<std::tuple<std::int64_t, double>> choice() const {
    const auto choice = run_->chooser ? run_->chooser->choice() : std::nullopt;
    if (!choice) return std::nullopt;
    return std::tuple(choice->bits, choice->link_seconds);
  }

  void resume_choice(std::int64_t bits, double link_seconds) {
    if (run_->chooser) run_->chooser->resume({static_cast<int>(bits), link_seconds});
  }

  // Takes an Account::Activity, and returns the one before.
  std::int64_t turn_to(std::int64_t activity) {
    if (!run_->account) return 0;
    return static_cast<std::int64_t>(run_->account->turn_to(static_cast<Account::Activity>(activity)));
  }

  double take_pace(std::int64_t samples) { return run_->account ? run_->account->take_pace(samples) : 0; }

  // What the user should hear of during the run.
  std::vector<std::string> take_notices() {
    std::vector<std::string> notices = {run_->chooser ? run_->chooser->take_notice() : "",
                                        run_->account ? run_->account->take_warning() : ""};
    std::erase(notices, "");
    return notices;
  }

  // Nothing, unless the Trainer logs its own metrics at this step of its loggers.
  Statistics::Metrics metrics(std::int64_t step, std::int64_t log_every_n_steps, bool is_stopping) {
    const bool is_due = log_every_n_steps != 0 && (is_stopping || (step + 1) % log_every_n_steps == 0);
    Statistics::Metrics metrics = is_due ? run_->statistics->take_metrics(step) : Statistics::Metrics();
    if (metrics.empty()) return metrics;
    std::ranges::move(run_->account->take_metrics(), std::back_inserter(metrics));
    if (run_->chooser) metrics.emplace_back("cgx/bits", run_->rules.usual().bits);
    return metrics;
  }

  // Each rank's number, host and seconds a step for data, compute, the link and the others.
  auto ranks() const {
    std::vector<std::tuple<std::int64_t, std::string, double, double, double, double>> rows;
    if (!run_->account) return rows;
    const Breakdown& breakdown = run_->account->breakdown();
    for (const control::Membership::Member& member : breakdown.membership().members) {
      const auto [data, compute, link, wait] = breakdown.of(static_cast<int>(rows.size()));
      rows.emplace_back(member.global_rank, member.host, data, compute, link, wait);
    }
    return rows;
  }

  // The steps, the raw and the sent bytes, and each parameter's name, bits and error.
  auto stats() const {
    const Statistics::Totals totals = run_->statistics->totals();
    const auto row = [](const Statistics::Entry& each) {
      return std::tuple(each.name, each.bits, each.error());
    };
    return std::tuple(totals.steps, totals.raw_bytes, totals.sent_bytes,
                      c10::fmap(run_->statistics->entries(), row));
  }

 private:
  static Run run_for(const Arguments& arguments) {
    const auto& [bits, codec, block_size, layer_min_size, patterns, pattern_bits, transport, is_auto] =
        arguments;
    const Rules::Arguments rules{bits, codec, block_size, layer_min_size, patterns, pattern_bits, is_auto};
    return {group::with_torch_errors([&] { return Rules(rules); }), asks_for_mpi(transport), is_auto};
  }

  void begin_step(std::int64_t step) {
    run_->step = step;
    ++run_->step_changes;
  }

  const Arguments arguments_;
  const Run first_;
  std::shared_ptr<Run> run_;
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(cgx, library) {
  library.class_<Replica>("_Replica")
      .def("reduce", &Replica::reduce)
      .def("reduce_gradient", &reduce_gradient)
      .def("end_round", &Replica::end_round)
      .def("compresses", &Replica::compresses)
      .def("summary", &Replica::summary)
      .def("report", &Replica::report)
      .def("needs_optimizers", &Replica::needs_optimizers)
      .def("assign_optimizers", &Replica::assign_optimizers)
      .def("parameters_to_probe", &Replica::parameters_to_probe)
      .def("assign_second_moments", &Replica::assign_second_moments);
  library.class_<OuterOptimizer>("_OuterOptimizer")
      .def(torch::init([](c10::intrusive_ptr<Replica> replica, const adapter::ProcessGroupPtr& host,
                          const OuterOptimizer::Arguments& arguments, std::int64_t steps) {
        return c10::make_intrusive<OuterOptimizer>(std::move(replica), adapter::group_of(*host), arguments,
                                                   steps);
      }))
      .def("steps", &OuterOptimizer::steps)
      .def("is_apart", &OuterOptimizer::is_apart)
      .def("end_step", &OuterOptimizer::end_step)
      .def("average", &OuterOptimizer::average)
      .def("state", &OuterOptimizer::state)
      .def("resume", &OuterOptimizer::resume);
  library.class_<Strategy>("Strategy")
      .def(torch::init<Strategy::Arguments>())
      // The spawn start method pickles the strategy, before it has a model.
      .def_pickle([](const c10::intrusive_ptr<Strategy>& self) { return self->arguments(); },
                  [](Strategy::Arguments state) { return c10::make_intrusive<Strategy>(std::move(state)); })
      .def("restart", &Strategy::restart)
      .def("bind", &Strategy::bind)
      .def("check_patterns", &Strategy::check_patterns)
      .def("follow_step", &Strategy::follow_step)
      .def("end_step", &Strategy::end_step)
      .def("ignore_steps", &Strategy::ignore_steps)
      .def("step", &Strategy::step)
      .def("choice", &Strategy::choice)
      .def("resume_choice", &Strategy::resume_choice)
      .def("turn_to", &Strategy::turn_to)
      .def("take_pace", &Strategy::take_pace)
      .def("take_notices", &Strategy::take_notices)
      .def("ranks", &Strategy::ranks)
      .def("resume", &Strategy::resume)
      .def("metrics", &Strategy::metrics)
      .def("stats", &Strategy::stats);
}

}  // namespace cgx::strategy
