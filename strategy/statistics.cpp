#include "strategy/statistics.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ops/codec/settings.h"

namespace cgx::strategy {

std::optional<double> Statistics::Entry::error() const {
  if (bits == codec::kExactBits) return 0;
  return squared_norm > 0 ? std::optional(squared_error / squared_norm) : std::nullopt;
}

std::size_t Statistics::add_entry(std::string name, std::int64_t bits) {
  const std::scoped_lock lock(mutex_);
  const auto known = std::ranges::find(entries_, name, &Entry::name);
  if (known != entries_.end()) return known - entries_.begin();
  entries_.push_back({std::move(name), bits});
  return entries_.size() - 1;
}

void Statistics::mark_exact(std::size_t entry) {
  const std::scoped_lock lock(mutex_);
  entries_[entry].bits = codec::kExactBits;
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

void Statistics::add_wait(Instant begin, Instant end) {
  const std::scoped_lock lock(mutex_);
  waits_.emplace_back(std::move(begin), std::move(end));
  collect_waits();
}

void Statistics::add_errors(std::vector<std::size_t> entries, HostCopy sums) {
  const std::scoped_lock lock(mutex_);
  errors_.emplace_back(std::move(entries), std::move(sums));
  collect_errors(false);
}

Statistics::Totals Statistics::totals() {
  const std::scoped_lock lock(mutex_);
  collect_waits();
  collect_errors(false);
  Entry all{.name = "", .bits = codec::kExactBits};
  for (const Entry& entry : entries_) {
    all.bits = std::min(all.bits, entry.bits);
    all.squared_error += entry.squared_error;
    all.squared_norm += entry.squared_norm;
  }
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
  if (now.waits > before.waits)
    metrics.emplace_back("cgx/wait_seconds", growth(&Totals::wait_seconds) / growth(&Totals::waits));
  return metrics;
}

std::vector<Statistics::Entry> Statistics::entries() {
  const std::scoped_lock lock(mutex_);
  collect_errors(true);
  return entries_;
}

void Statistics::collect_waits() {
  for (; !waits_.empty(); waits_.pop_front()) {
    const auto& [begin, end] = waits_.front();
    if (!begin.has_passed() || !end.has_passed()) return;
    ++totals_.waits;
    totals_.wait_seconds += std::max(0.0, begin.seconds_until(end));
  }
}

void Statistics::collect_errors(bool wait) {
  for (; !errors_.empty(); errors_.pop_front()) {
    const auto& [numbers, copy] = errors_.front();
    if (!wait && !copy.has_arrived()) return;
    const auto sums = copy.wait().accessor<double, 2>();
    for (std::int64_t i = 0; i < std::ssize(numbers); ++i) {
      // A step that overflowed, or did not use the parameter, says nothing about the codec.
      if (!std::isfinite(sums[i][0] + sums[i][1]) || sums[i][1] == 0) continue;
      entries_[numbers[i]].squared_error = sums[i][0];
      entries_[numbers[i]].squared_norm = sums[i][1];
    }
  }
}

}  // namespace cgx::strategy
