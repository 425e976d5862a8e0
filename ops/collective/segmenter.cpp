#include "ops/collective/segmenter.h"

#include <algorithm>
#include <stdexcept>

namespace cgx::collective {

// A slice takes as many blocks from a shard as it would if all were dealt out in turn, but takes them in one
// run. So slices differ in size by at most one block, however many shards there are.
BlockRange Slice::within(const BlockRange& shard) const {
  const auto start_of = [&](std::int64_t slice) {
    const auto dealt = [&](std::int64_t blocks) {
      return blocks / count * slice + std::min(blocks % count, slice);
    };
    return shard.begin + dealt(shard.end) - dealt(shard.begin);
  };
  return {start_of(index), start_of(index + 1)};
}

Segmenter::Segmenter(const Reduction& reduction, const SegmentLimits& limits, int shards)
    : reduction_(&reduction), limits_(limits), shards_(shards) {
  enter_parameter();
}

void Segmenter::enter_parameter() {
  while (!done() && reduction_->parameters[position_].numel == 0) ++position_;
  if (done()) return;
  const Parameter& parameter = reduction_->parameters[position_];
  const std::int64_t values = std::min<std::int64_t>(parameter.settings.block_size, parameter.numel);
  const auto raw = static_cast<std::int64_t>(values * codec::size_of(reduction_->dtype));
  const auto packed =
      static_cast<std::int64_t>(codec::packed_size(parameter.settings, reduction_->dtype, values));
  const SegmentLimits spare = {shards_ * (raw + kAlignment), shards_ * (packed + kAlignment)};
  const auto fitting = [&](const SegmentLimits& taken) {
    return std::min((limits_.raw_bytes - taken.raw_bytes) / raw,
                    (limits_.packed_bytes - taken.packed_bytes) / packed);
  };
  const std::int64_t most = std::max(fitting(spare), std::min(fitting({}), shards_));
  if (most == 0) throw std::logic_error("a block does not fit in a segment");
  slice_ = {&parameter, slice_.tensor_offset, 0, (parameter.blocks() + most - 1) / most};
  const std::int64_t blocks = (parameter.blocks() + slice_.count - 1) / slice_.count;
  slice_size_ = {blocks * raw + spare.raw_bytes, blocks * packed + spare.packed_bytes};
}

void Segmenter::next(std::vector<Slice>& slices) {
  slices.clear();
  SegmentLimits room = limits_;
  while (!done() && (slices.empty() || (slice_size_.raw_bytes <= room.raw_bytes &&
                                        slice_size_.packed_bytes <= room.packed_bytes))) {
    slices.push_back(slice_);
    room.raw_bytes -= slice_size_.raw_bytes;
    room.packed_bytes -= slice_size_.packed_bytes;
    if (++slice_.index < slice_.count) continue;
    slice_.tensor_offset += slice_.parameter->numel * codec::size_of(reduction_->dtype);
    ++position_;
    enter_parameter();
  }
}

}  // namespace cgx::collective
