#include "ops/collective/pipeline.h"

#include <algorithm>
#include <array>

namespace cgx::collective {
namespace {

// At each tick, a step is taken for the segment that is `lag` behind the tick. What it waits for was sent at
// an earlier tick, and ticks are the same on every rank, so waits cannot form a cycle.
//
// Ranks learn of the upcoming reduction at different times. So only what waits for nobody's later steps is
// done for it early: starting a segment.
struct Step {
  void (Slot::*take)();
  int lag;
};
constexpr std::array<Step, 4> kFlatSteps = {
    {{&Slot::reduce, 0}, {&Slot::share, 0}, {&Slot::relay, 3}, {&Slot::finish, 3}}};
constexpr std::array<Step, 5> kHierarchySteps = {
    {{&Slot::scatter, 0}, {&Slot::reduce, 2}, {&Slot::share, 2}, {&Slot::relay, 4}, {&Slot::finish, 5}}};

// One slot rests between segments, so that its messages have left by the time it is needed.
constexpr int kMostInFlight = Schedule::kMostSlots - 1;
static_assert(kHierarchySteps.back().lag < kMostInFlight);
static_assert(Schedule::kMostSlots * Slot::kChannels <= transport::Transport::kChannels);

bool overlap(const Reduction& first, const Reduction& second) {
  const std::less<> before;
  return before(first.data, second.data + second.raw_bytes()) &&
         before(second.data, first.data + first.raw_bytes());
}

}  // namespace

Pipeline::Pipeline(Topology topology, const Links& links, const Schedule& schedule, std::byte* outbox)
    : topology_(std::move(topology)), schedule_(schedule) {
  const std::size_t bytes_each = schedule.outbox_bytes(topology_);
  if (outbox == nullptr) {
    own_outbox_ = links.device->allocate(schedule.slots() * bytes_each);
    outbox = own_outbox_.get();
  }
  slots_.reserve(schedule.slots());
  for (int number = 0; number < schedule.slots(); ++number) {
    slots_.emplace_back(topology_, links, schedule_, number, outbox + number * bytes_each);
  }
}

Segmenter Pipeline::segments_of(const Reduction& reduction) const {
  return {reduction, schedule_.limits, topology_.shard_count()};
}

void Pipeline::run(const Reduction& reduction, const Upcoming& upcoming) {
  if (segmenter_.reduction() != &reduction) segmenter_ = segments_of(reduction);
  const std::int64_t first = finished_;
  std::int64_t end = first;
  for (Segmenter counter = segments_of(reduction); !counter.done(); counter.next(slices_)) ++end;
  const auto steps = topology_.is_flat() ? std::span<const Step>(kFlatSteps) : kHierarchySteps;
  const auto lag_of = [this](const Step& step) { return schedule_.is_serial ? 0 : step.lag; };

  for (std::int64_t tick = first; finished_ < end; ++tick) {
    start_segments(reduction, upcoming);
    for (const Step& step : steps) {
      const std::int64_t segment = tick - lag_of(step);
      if (segment >= first && segment < end) (slot(segment).*step.take)();
    }
    finished_ = std::max(first, tick - lag_of(steps.back()) + 1);
  }

  // The caller may exit as soon as this returns.
  for (std::int64_t segment = std::max(first, started_ - std::ssize(slots_)); segment < end; ++segment) {
    slot(segment).flush();
  }
  if (segmenter_.reduction() == &reduction) segmenter_ = {};
}

void Pipeline::start_segments(const Reduction& running, const Upcoming& upcoming) {
  const std::int64_t first = started_;
  for (; started_ < finished_ + std::min(schedule_.slots(), kMostInFlight); ++started_) {
    if (segmenter_.done() && segmenter_.reduction() == &running && upcoming) {
      const Reduction* next = upcoming();
      if (next != nullptr && !overlap(running, *next)) segmenter_ = segments_of(*next);
    }
    if (segmenter_.done()) break;
    segmenter_.next(slices_);
    slot(started_).flush();
    slot(started_).open(*segmenter_.reduction(), slices_);
  }
  // All receives are posted first: Gloo's notice of one would otherwise queue behind our own data.
  for (std::int64_t segment = first; segment < started_; ++segment) {
    slot(segment).offer();
    if (topology_.is_flat()) slot(segment).scatter();
  }
}

}  // namespace cgx::collective
