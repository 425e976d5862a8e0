#include "strategy/strategy.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>

#include "ops/group/work.h"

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

std::vector<NamedParameter> merge_tied(const std::vector<Strategy::Use>& uses) {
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

Run run_for(const Strategy::Arguments& arguments) {
  const auto& [bits, codec, block_size, layer_min_size, patterns, pattern_bits, transport, is_auto] =
      arguments;
  const Rules::Arguments rules{bits, codec, block_size, layer_min_size, patterns, pattern_bits, is_auto};
  return {group::with_torch_errors([&] { return Rules(rules); }), asks_for_mpi(transport), is_auto};
}

}  // namespace

Strategy::Strategy(Arguments arguments) : arguments_(std::move(arguments)), first_(run_for(arguments_)) {
  restart();
}

void Strategy::restart() {
  run_ = std::make_shared<Run>(Run{first_.rules, first_.asks_for_mpi, first_.chooses_bits, first_.given});
}

c10::intrusive_ptr<Replica> Strategy::bind(const Subteam& ranks, const Subteam& timed,
                                           const std::vector<Use>& uses, const Wrapping& wrapping,
                                           const Replica* earlier) {
  if (run_->asks_for_mpi) ranks.group().start_mpi();
  return c10::make_intrusive<Replica>(run_, ranks, timed, merge_tied(uses), wrapping, earlier);
}

void Strategy::check_patterns() const {
  group::with_torch_errors([&] { run_->rules.check_patterns(run_->names); });
}

void Strategy::follow_step(std::int64_t step) {
  if (step != run_->step) begin_step(step);
}

void Strategy::resume(std::int64_t version, std::optional<std::int64_t> step) {
  TORCH_CHECK_VALUE(version <= kCheckpointVersion, "the checkpoint's 'lightning_cgx' entry has version ",
                    version, ", and this lightning-cgx reads up to ", kCheckpointVersion,
                    ". Upgrade it, or delete that entry");
  TORCH_CHECK_VALUE(step, "the checkpoint's 'lightning_cgx' entry has no step. Delete that entry");
  begin_step(*step);
}

std::optional<std::tuple<std::int64_t, double>> Strategy::choice() const {
  const auto choice = run_->chooser ? run_->chooser->choice() : std::nullopt;
  if (!choice) return std::nullopt;
  return std::tuple(choice->bits, choice->link_seconds);
}

void Strategy::resume_choice(std::int64_t bits, double link_seconds) {
  if (run_->chooser) run_->chooser->resume({static_cast<int>(bits), link_seconds});
}

std::int64_t Strategy::turn_to(std::int64_t activity) {
  if (!run_->account) return 0;
  return static_cast<std::int64_t>(run_->account->turn_to(static_cast<Account::Activity>(activity)));
}

std::vector<std::string> Strategy::take_notices() {
  std::vector<std::string> notices = {run_->chooser ? run_->chooser->take_notice() : "",
                                      run_->account ? run_->account->take_warning(run_->given) : ""};
  std::erase(notices, "");
  return notices;
}

Statistics::Metrics Strategy::metrics(std::int64_t step, std::int64_t log_every_n_steps, bool is_stopping) {
  const bool is_due = log_every_n_steps != 0 && (is_stopping || (step + 1) % log_every_n_steps == 0);
  Statistics::Metrics metrics = is_due ? run_->statistics->take_metrics(step) : Statistics::Metrics();
  if (metrics.empty()) return metrics;
  std::ranges::move(run_->account->take_metrics(), std::back_inserter(metrics));
  if (run_->chooser) metrics.emplace_back("cgx/bits", run_->rules.usual().bits);
  return metrics;
}

std::vector<Strategy::RankRow> Strategy::ranks() const {
  std::vector<RankRow> rows;
  if (!run_->account) return rows;
  const Breakdown& breakdown = run_->account->breakdown();
  for (const control::Membership::Member& member : breakdown.membership().members) {
    const auto [data, compute, link, wait] = breakdown.of(static_cast<int>(rows.size()));
    rows.emplace_back(member.global_rank, member.host, data, compute, link, wait);
  }
  return rows;
}

std::tuple<std::int64_t, std::int64_t, std::int64_t, std::vector<Strategy::ParameterRow>> Strategy::stats()
    const {
  const Statistics::Totals totals = run_->statistics->totals();
  const auto row = [](const Statistics::Entry& each) {
    return ParameterRow(each.name, each.bits, each.error());
  };
  return std::tuple(totals.steps, totals.raw_bytes, totals.sent_bytes,
                    c10::fmap(run_->statistics->entries(), row));
}

void Strategy::begin_step(std::int64_t step) {
  run_->step = step;
  ++run_->step_changes;
}

}  // namespace cgx::strategy
