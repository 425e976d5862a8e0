#include "strategy/gradients/statistics.h"

#include <algorithm>
#include <cstring>
#include <iomanip>
#include <utility>

#include "base/text.h"
#include "ops/codec/settings.h"
#include "strategy/gradients/rules.h"

namespace cgx::strategy {
namespace {

// For an optimizer that works on whole matrices. This lies between the errors of 4 bits and of 5.
constexpr double kHarmfulMatrixError = 0.2;
constexpr std::size_t kMostNames = 8;

}  // namespace

// An update that is made of whole matrices has a size of its own, as Adam's has.
ErrorEstimate Statistics::Entry::in_update() const {
  if (optimizer.update != Update::kMatrix || last.weight == 0) return last;
  return {error_gain(optimizer.update) * last.error, static_cast<double>(numel)};
}

std::optional<double> Statistics::Entry::error() const {
  if (bits == codec::kExactBits) return 0;
  return last.weight > 0 ? std::optional(in_update().error) : std::nullopt;
}

std::size_t Statistics::add_entry(std::string name, std::int64_t numel, std::int64_t bits) {
  const std::scoped_lock lock(mutex_);
  const auto known = std::ranges::find(entries_, name, &Entry::name);
  if (known != entries_.end()) return known - entries_.begin();
  entries_.push_back({std::move(name), bits, numel});
  return entries_.size() - 1;
}

void Statistics::set_bits(std::size_t entry, std::int64_t bits) {
  const std::scoped_lock lock(mutex_);
  if (entries_[entry].bits == bits) return;
  collect_errors(true);
  entries_[entry].bits = bits;
  entries_[entry].last = {};
}

void Statistics::set_optimizer(std::size_t entry, Optimizer optimizer) {
  const std::scoped_lock lock(mutex_);
  entries_[entry].optimizer = std::move(optimizer);
}

void Statistics::reach_step(std::int64_t steps) {
  const std::scoped_lock lock(mutex_);
  totals_.steps = std::max(totals_.steps, steps);
}

void Statistics::add_bytes(std::int64_t raw, std::int64_t sent) {
  const std::scoped_lock lock(mutex_);
  totals_.raw_bytes += raw;
  totals_.sent_bytes += sent;
}

void Statistics::add_readings(std::vector<std::size_t> entries, HostCopy readings) {
  const std::scoped_lock lock(mutex_);
  errors_.emplace_back(std::move(entries), std::move(readings));
  collect_errors(false);
}

Statistics::Totals Statistics::totals() {
  const std::scoped_lock lock(mutex_);
  collect_errors(false);
  Entry all{.name = "", .bits = codec::kExactBits};
  for (const Entry& entry : entries_) {
    all.bits = std::min(all.bits, entry.bits);
    const auto [error, weight] = entry.in_update();
    all.last.error += weight * error;
    all.last.weight += weight;
  }
  if (all.last.weight > 0) all.last.error /= all.last.weight;
  totals_.error = all.error();
  return totals_;
}

Statistics::Metrics Statistics::take_metrics(std::int64_t step) {
  const Totals now = totals();
  const std::scoped_lock lock(mutex_);
  if (step == logged_step_ || now.sent_bytes == logged_.sent_bytes) return {};
  logged_step_ = step;
  const Totals before = std::exchange(logged_, now);
  const auto growth = [&](auto total) { return static_cast<double>(now.*total - before.*total); };
  Metrics metrics = {{"cgx/compression_ratio", growth(&Totals::raw_bytes) / growth(&Totals::sent_bytes)}};
  if (now.error) metrics.emplace_back("cgx/error", *now.error);
  return metrics;
}

std::string Statistics::take_warning() {
  const std::scoped_lock lock(mutex_);
  collect_errors(false);
  std::vector<std::string> errors;
  std::vector<std::string> rules;
  std::string reason;
  for (Entry& entry : entries_) {
    const bool lacks_bits = entry.optimizer.update == Update::kMatrix &&
                            entry.bits < Rules::kDefaultBits + extra_bits(Update::kMatrix);
    const double error = entry.in_update().error;
    if (entry.was_warned_of || error <= (lacks_bits ? kHarmfulMatrixError : harmful_error(entry.bits)))
      continue;
    entry.was_warned_of = true;
    errors.push_back(concat(std::setprecision(2), error, " for '", entry.name, "'"));
    if (lacks_bits) {
      reason = reason_for_extra_bits(entry.optimizer);
    } else {
      rules.push_back("'" + entry.name + "': 32");
    }
  }
  if (errors.empty()) return "";
  std::string text =
      concat("cgx: compression adds enough noise to hurt training. In the optimizer's update, ",
             "the squared error over the squared norm is ", join(errors, ", ", kMostNames));
  if (!reason.empty())
    text += concat(". ", reason, ". Pass no bits, and its parameters get as many as they need");
  if (!rules.empty()) text += concat(". To send such a gradient exactly, pass layers={", join(rules), "}");
  return text;
}

std::vector<Statistics::Entry> Statistics::entries() {
  const std::scoped_lock lock(mutex_);
  collect_errors(true);
  return entries_;
}

void Statistics::collect_errors(bool wait) {
  for (; !errors_.empty(); errors_.pop_front()) {
    const auto& [numbers, copy] = errors_.front();
    if (!wait && !copy.has_arrived()) return;
    const at::Tensor& rows = copy.wait();
    std::vector<ProbeReading> readings(numbers.size());
    TORCH_INTERNAL_ASSERT(rows.nbytes() == readings.size() * sizeof(ProbeReading));
    std::memcpy(readings.data(), rows.const_data_ptr(), rows.nbytes());
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      Entry& entry = entries_[numbers[i]];
      entry.last = estimate_error(readings[i], entry.numel).value_or(entry.last);
    }
  }
}

}  // namespace cgx::strategy
