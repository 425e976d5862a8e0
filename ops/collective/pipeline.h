#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "ops/collective/slot.h"

namespace cgx::collective {

// The all-reduce, for every device and transport. Unless its schedule is serial, it keeps several segments in
// flight, each in a Slot, and staggers their steps so that the links carry some while the processor works on
// others.
//
// One thread uses it. After an exception it is of no further use.
class Pipeline {
 public:
  // The reduction that will be run next, if that is known by now.
  using Upcoming = std::function<const Reduction*()>;

  // `outbox` is the memory that transports send from, with room for all slots, or null to take the device's.
  Pipeline(Topology topology, const Links& links, const Schedule& schedule, std::byte* outbox = nullptr);
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;

  // As `reduction` nears its end, the first segments of the upcoming one are started.
  void run(const Reduction& reduction, const Upcoming& upcoming = nullptr);

 private:
  Segmenter segments_of(const Reduction& reduction) const;
  void start_segments(const Reduction& running, const Upcoming& upcoming);
  Slot& slot(std::int64_t segment) { return slots_[segment % std::ssize(slots_)]; }

  const Topology topology_;
  const Schedule schedule_;
  std::shared_ptr<std::byte[]> own_outbox_;
  std::vector<Slot> slots_;

  Segmenter segmenter_;
  std::vector<Slice> slices_;
  std::int64_t started_ = 0;  // both count segments, through all reductions
  std::int64_t finished_ = 0;
};

}  // namespace cgx::collective
