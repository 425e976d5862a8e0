// torch.classes.cgx.Strategy, which holds a run's settings and statistics, and the _Replica that it makes of
// each model.

#include <torch/library.h>

#include "ops/c10d/bindings.h"
#include "ops/group/work.h"
#include "strategy/replica.h"

namespace cgx::strategy {
namespace {

bool asks_for_mpi(const std::string& transport) {
  TORCH_CHECK_VALUE(transport == "auto" || transport == "mpi", "transport must be 'auto' or 'mpi', got '",
                    transport, "'");
  return transport == "mpi";
}

Kind kind_named(const std::string& name) {
  if (name == "dense") return Kind::kDense;
  if (name == "table") return Kind::kTable;
  if (name == "sparse") return Kind::kSparse;
  TORCH_CHECK_VALUE(name == "absent", "there is no kind of parameter called '", name, "'");
  return Kind::kAbsent;
}

class Strategy final : public torch::CustomClassHolder {
 public:
  Strategy(std::optional<std::int64_t> bits, std::string codec, std::optional<std::int64_t> block_size,
           std::int64_t layer_min_size, std::vector<std::string> patterns,
           std::vector<std::int64_t> pattern_bits, const std::string& transport) {
    group::with_torch_errors([&] {
      const Rules rules(
          {bits, std::move(codec), block_size, layer_min_size, std::move(patterns), std::move(pattern_bits)});
      run_ = std::make_shared<Run>(Run{rules, asks_for_mpi(transport)});
    });
  }

  // Forgets the models, the step and the statistics.
  void restart() { run_ = std::make_shared<Run>(Run{run_->rules, run_->over_mpi}); }

  c10::intrusive_ptr<Replica> bind(const c10::intrusive_ptr<c10d::ProcessGroup>& process_group,
                                   const std::vector<std::vector<std::string>>& names,
                                   const std::vector<at::Tensor>& parameters,
                                   const std::vector<std::string>& kinds) {
    std::shared_ptr<group::Group> group = group::group_of(*process_group);
    if (run_->over_mpi) group->start_mpi();
    std::vector<NamedParameter> named;
    for (std::size_t i = 0; i < names.size(); ++i)
      named.push_back({names[i], parameters.at(i), kind_named(kinds.at(i))});
    return c10::make_intrusive<Replica>(run_, std::move(group), named);
  }

  void check_patterns() const {
    group::with_torch_errors([&] { run_->rules.check_patterns(run_->names); });
  }

  void begin_step(std::int64_t step) {
    run_->step = step;
    ++run_->step_changes;
  }

  std::tuple<std::int64_t, std::int64_t, std::int64_t, std::int64_t, double, std::optional<double>> totals()
      const {
    const auto [steps, raw_bytes, sent_bytes, waits, wait_seconds, error] = run_->statistics->totals();
    return {steps, raw_bytes, sent_bytes, waits, wait_seconds, error};
  }

  std::vector<std::tuple<std::string, std::int64_t, std::optional<double>>> parameters() const {
    return c10::fmap(run_->statistics->entries(), [](const Statistics::Entry& entry) {
      return std::tuple(entry.name, entry.bits, entry.error());
    });
  }

 private:
  std::shared_ptr<Run> run_;
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(cgx, library) {
  using ReplicaPtr = c10::intrusive_ptr<Replica>;
  library.class_<Replica>("_Replica")
      .def("reduce", &Replica::reduce)
      .def("summary", &Replica::summary)
      .def("preconditioned_parameters",
           [](const ReplicaPtr& self) { return self->second_moments().parameters(); })
      .def("assign_second_moments",
           [](const ReplicaPtr& self, const std::vector<std::optional<at::Tensor>>& moments) {
             self->second_moments().assign(moments);
           });
  library.class_<Strategy>("Strategy")
      .def(torch::init<std::optional<std::int64_t>, std::string, std::optional<std::int64_t>, std::int64_t,
                       std::vector<std::string>, std::vector<std::int64_t>, std::string>())
      .def("restart", &Strategy::restart)
      .def("bind", &Strategy::bind)
      .def("check_patterns", &Strategy::check_patterns)
      .def("begin_step", &Strategy::begin_step)
      .def("totals", &Strategy::totals)
      .def("parameters", &Strategy::parameters);
}

}  // namespace cgx::strategy
