#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "ops/collective/segmenter.h"
#include "ops/collective/slot.h"
#include "ops/collective/topology.h"

namespace cgx::collective {

// The all-reduce, for every device and transport. It keeps several segments in flight, each in a Slot, and
// staggers their steps so that the links carry some while the processor works on others.
//
// One thread uses it. After an exception it is of no further use.
class Pipeline {
 public:
  static constexpr int kSlots = 8;

  // The reduction that will be run next, if that is known by now.
  using Upcoming = std::function<const Reduction*()>;

  // `outbox` is the memory that transports send from: `outbox_bytes` of it, or null to take the device's.
  // The topology and limits must match those of the other ranks.
  Pipeline(Topology topology, const Links& links, const SegmentLimits& limits, std::byte* outbox = nullptr);
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;

  static std::size_t outbox_bytes(const Topology& topology, const SegmentLimits& limits);

  // Limits near `wanted` with which all scratch memory fits in `scratch_bytes`, but that hold any one block.
  static SegmentLimits fit(const Topology& topology, SegmentLimits wanted, std::int64_t scratch_bytes);

  // As `reduction` nears its end, the first segments of the upcoming one are started.
  void run(const Reduction& reduction, const Upcoming& upcoming = nullptr);

 private:
  std::int64_t count_segments(const Reduction& reduction);
  void start_segments(const Reduction& running, const Upcoming& upcoming);
  Slot& slot(std::int64_t segment) { return slots_[segment % kSlots]; }

  const Topology topology_;
  const SegmentLimits limits_;
  std::shared_ptr<std::byte[]> own_outbox_;
  std::vector<Slot> slots_;
  Segmenter segmenter_;
  std::vector<Slice> slices_;
  std::int64_t started_ = 0;  // both count segments, through all reductions
  std::int64_t finished_ = 0;
};

}  // namespace cgx::collective
