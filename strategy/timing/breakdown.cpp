#include "strategy/timing/breakdown.h"

#include <algorithm>
#include <iomanip>
#include <limits>
#include <map>
#include <numeric>

#include "base/text.h"

namespace cgx::strategy {
namespace {

// A rank is slow in a step if it works longer than the median rank by both of these.
constexpr double kSlowShareOfStep = 0.2;
constexpr double kSlowSeconds = 0.005;
constexpr double kStepsUntilNamed = 16;

void add_to(Breakdown::Seconds& sum, const Breakdown::Seconds& part, double factor) {
  sum = {sum.data + factor * part.data, sum.compute + factor * part.compute, sum.link + factor * part.link,
         sum.wait + factor * part.wait};
}

// A shard whose gradients come early waits for the others' in its next gather, so each is taken by itself.
double seconds_on_link(std::span<const StepTimes> ranks) {
  std::map<int, StepTimes> least;
  for (const StepTimes& own : ranks) {
    StepTimes& of_shard = least.try_emplace(own.shard, own).first->second;
    of_shard.gradient_wait = std::min(of_shard.gradient_wait, own.gradient_wait);
    of_shard.other_waits = std::min(of_shard.other_waits, own.other_waits);
  }
  double seconds = std::numeric_limits<double>::infinity();
  for (const auto& [_, each] : least) seconds = std::min(seconds, each.gradient_wait + each.other_waits);
  return seconds;
}

}  // namespace

Breakdown::Breakdown(control::Membership membership)
    : membership_(std::move(membership)), totals_(membership_.size()), slow_steps_(membership_.size()) {}

std::optional<Breakdown::Seconds> Breakdown::add(std::span<const StepTimes> ranks) {
  const double steps = std::ranges::min(ranks, {}, &StepTimes::steps).steps;
  if (steps == 0) return std::nullopt;
  const double link = seconds_on_link(ranks);
  Seconds mean;
  std::vector<double> work;
  for (const StepTimes& own : ranks) {
    const double blocked = own.gradient_wait + own.other_waits;
    const Seconds seconds{own.data, std::max(0.0, own.total - own.data - blocked), link, blocked - link};
    add_to(totals_[work.size()], seconds, 1);
    add_to(mean, seconds, 1 / (steps * static_cast<double>(ranks.size())));
    work.push_back(seconds.busy() / steps);
  }
  steps_ += steps;

  std::vector<double> sorted = work;
  std::ranges::sort(sorted);
  const double limit =
      sorted[(sorted.size() - 1) / 2] + std::max(kSlowSeconds, kSlowShareOfStep * mean.total());
  for (std::size_t rank = 0; rank < work.size(); ++rank) {
    double& count = slow_steps_[rank];
    if (count >= 0) count = std::max(0.0, count + (work[rank] > limit ? steps : -2 * steps));
  }
  return mean;
}

Breakdown Breakdown::since(const Breakdown& earlier) const {
  Breakdown growth = *this;
  growth.steps_ -= earlier.steps_;
  for (std::size_t rank = 0; rank < totals_.size(); ++rank)
    add_to(growth.totals_[rank], earlier.totals_[rank], -1);
  return growth;
}

Breakdown::Seconds Breakdown::of(int rank) const {
  Seconds seconds;
  if (steps_ > 0) add_to(seconds, totals_[rank], 1 / steps_);
  return seconds;
}

Breakdown::Seconds Breakdown::mean() const {
  Seconds seconds;
  for (int rank = 0; rank < membership_.size(); ++rank) add_to(seconds, of(rank), 1.0 / membership_.size());
  return seconds;
}

std::vector<int> Breakdown::by_work() const {
  std::vector<int> ranks(totals_.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::ranges::sort(ranks, {}, [&](int rank) { return totals_[rank].busy(); });
  return ranks;
}

int Breakdown::slowest() const {
  return by_work().back();
}

Breakdown::Seconds Breakdown::typical() const {
  return of(by_work()[(totals_.size() - 1) / 2]);
}

std::string Breakdown::take_warning(const GivenOptions& given) {
  std::vector<int> slow;
  for (int rank = 0; rank < membership_.size(); ++rank) {
    if (slow_steps_[rank] < kStepsUntilNamed) continue;
    slow_steps_[rank] = -1;
    slow.push_back(rank);
  }
  if (slow.empty()) return "";
  return concat("cgx: the other ranks keep waiting for ", membership_.describe(slow),
                ". Try this: ", cure_for(*this, slow[0], given));
}

std::string describe_seconds(double seconds) {
  return seconds < 0.9995 ? concat(std::setprecision(3), 1e3 * seconds, " ms")
                          : concat(std::fixed, std::setprecision(2), seconds, " s");
}

std::string cure_for(const Breakdown& breakdown, int rank, const GivenOptions& given) {
  const Breakdown::Seconds own = breakdown.of(rank);
  const Breakdown::Seconds typical = breakdown.typical();
  const std::string name = breakdown.membership().describe(rank);
  if (own.data - typical.data > own.compute - typical.compute)
    return "give the loader of " + name + " more workers, or faster storage";
  if (given.balance || given.sync_every > 1)  // which refuses `balance`
    return "find out what else keeps the device of " + name + " busy, or train without it";
  return concat("pass ", given.has_global_batch ? "" : "global_batch_size and ", "balance=True, so that ",
                name, " gets less of each batch");
}

}  // namespace cgx::strategy
