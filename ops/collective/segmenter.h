#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ops/collective/reduction.h"
#include "ops/collective/topology.h"

namespace cgx::collective {

// Buffers, and the places of messages in them, start on a cache line.
inline constexpr std::int64_t kAlignment = 64;
constexpr std::size_t aligned(std::size_t bytes) {
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

// The most that a segment may hold. One block must fit.
struct SegmentLimits {
  std::int64_t raw_bytes = 0;
  std::int64_t packed_bytes = 0;
};

// Slice `index` of the `count` that a parameter is cut into. It takes blocks from every shard alike, so that
// each segment keeps all links busy.
struct Slice {
  const Parameter* parameter = nullptr;
  std::int64_t tensor_offset = 0;  // of the parameter, in bytes
  std::int64_t index = 0;
  std::int64_t count = 1;

  // Of a shard's blocks, those in this slice.
  BlockRange within(const BlockRange& shard) const;
};

// Cuts a reduction into segments: large parameters are sliced and small ones travel together.
//
// Shards hold whole blocks, so some are fuller than others, and the owner of a full one receives it from
// every host. Each slice therefore counts with one more block for every shard, which makes the limits bound
// the receivers' buffers too. That fails only if the limits are too small for two blocks a shard.
class Segmenter {
 public:
  Segmenter() = default;
  Segmenter(const Reduction& reduction, const SegmentLimits& limits, int shards);

  const Reduction* reduction() const { return reduction_; }
  bool done() const { return reduction_ == nullptr || position_ == reduction_->parameters.size(); }

  // Replaces `slices` by the next segment's.
  void next(std::vector<Slice>& slices);

 private:
  void enter_parameter();

  const Reduction* reduction_ = nullptr;
  SegmentLimits limits_;
  std::int64_t shards_ = 0;
  std::size_t position_ = 0;
  Slice slice_;               // the next one
  SegmentLimits slice_size_;  // at most
};

}  // namespace cgx::collective
