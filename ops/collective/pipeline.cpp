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

constexpr std::array<Step, 3> kFlatSteps = {{{&Slot::reduce, 0}, {&Slot::relay, 3}, {&Slot::finish, 3}}};
constexpr std::array<Step, 4> kHierarchySteps = {
    {{&Slot::scatter, 0}, {&Slot::reduce, 2}, {&Slot::relay, 4}, {&Slot::finish, 5}}};

// One slot rests between segments, so that its messages have left by the time it is needed.
constexpr int kInFlight = Pipeline::kSlots - 1;

static_assert(kHierarchySteps.back().lag < kInFlight);
static_assert(Pipeline::kSlots * Slot::kChannels <= transport::Transport::kChannels);

bool overlap(const Reduction& first, const Reduction& second) {
  const std::less<> before;
  return before(first.data, second.data + second.raw_bytes()) &&
         before(second.data, first.data + first.raw_bytes());
}

}  // namespace

Pipeline::Pipeline(Topology topology, const Links& links, const SegmentLimits& limits, std::byte* outbox)
    : topology_(std::move(topology)), limits_(limits) {
  if (outbox == nullptr) {
    own_outbox_ = links.device->allocate(outbox_bytes(topology_, limits));
    outbox = own_outbox_.get();
  }
  slots_.reserve(kSlots);
  for (int number = 0; number < kSlots; ++number) {
    slots_.emplace_back(topology_, links, limits, number,
                        outbox + number * Slot::outbox_bytes(topology_, limits));
  }
}

std::size_t Pipeline::outbox_bytes(const Topology& topology, const SegmentLimits& limits) {
  return kSlots * Slot::outbox_bytes(topology, limits);
}

SegmentLimits Pipeline::fit(const Topology& topology, SegmentLimits wanted, std::int64_t scratch_bytes) {
  constexpr SegmentLimits kOneBlock = {4 * kMaxBlockSize, kMaxBlockSize + 64};
  // Beside its outbox, a slot has an inbox for about one segment in each form that it receives.
  const std::int64_t inbox = wanted.packed_bytes + (topology.is_flat() ? 0 : wanted.raw_bytes);
  const std::size_t needed = outbox_bytes(topology, wanted) + kSlots * (inbox + inbox / 4);
  const double scale = std::min(1.0, static_cast<double>(scratch_bytes) / static_cast<double>(needed));
  const auto scaled = [scale](std::int64_t bytes) {
    return static_cast<std::int64_t>(scale * static_cast<double>(bytes));
  };
  // Only neighbours exchange raw values. Without any, the raw size costs no memory.
  return {std::max(topology.is_flat() ? wanted.raw_bytes : scaled(wanted.raw_bytes), kOneBlock.raw_bytes),
          std::max(scaled(wanted.packed_bytes), kOneBlock.packed_bytes)};
}

void Pipeline::run(const Reduction& reduction, const Upcoming& upcoming) {
  if (segmenter_.reduction() != &reduction) segmenter_ = Segmenter(reduction, limits_);
  const std::int64_t first = finished_;
  const std::int64_t end = first + count_segments(reduction);
  const auto steps = topology_.is_flat() ? std::span<const Step>(kFlatSteps) : kHierarchySteps;

  for (std::int64_t tick = first; finished_ < end; ++tick) {
    start_segments(reduction, upcoming);
    for (const Step& step : steps) {
      const std::int64_t segment = tick - step.lag;
      if (segment >= first && segment < end) (slot(segment).*step.take)();
    }
    finished_ = std::max(first, tick - steps.back().lag + 1);
  }
  // The caller may exit as soon as this returns.
  for (std::int64_t segment = std::max(first, started_ - kSlots); segment < end; ++segment) {
    slot(segment).flush();
  }
  if (segmenter_.reduction() == &reduction) segmenter_ = {};
}

std::int64_t Pipeline::count_segments(const Reduction& reduction) {
  std::int64_t count = 0;
  for (Segmenter segmenter(reduction, limits_); !segmenter.done(); segmenter.next(slices_)) ++count;
  return count;
}

void Pipeline::start_segments(const Reduction& running, const Upcoming& upcoming) {
  const std::int64_t first = started_;
  for (; started_ < finished_ + kInFlight; ++started_) {
    if (segmenter_.done() && segmenter_.reduction() == &running && upcoming) {
      const Reduction* next = upcoming();
      if (next != nullptr && !overlap(running, *next)) segmenter_ = Segmenter(*next, limits_);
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
