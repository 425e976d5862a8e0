#include "ops/collective/plan.h"

#include <algorithm>

namespace cgx::collective {

void Plan::assign(std::span<const Slice> slices, codec::Dtype dtype, const SegmentLimits& room) {
  cut_pieces(slices, dtype);
  is_padded_ = room.packed_bytes > 0 && topology_.is_even() && pad(room);
  list_messages();
}

void Plan::cut_pieces(std::span<const Slice> slices, codec::Dtype dtype) {
  const auto value_bytes = static_cast<std::int64_t>(codec::size_of(dtype));
  pieces_.clear();
  starts_.clear();
  Start next;
  for (int shard = 0; shard < topology_.shard_count(); ++shard) {
    starts_.push_back(next);
    for (const Slice& slice : slices) {
      const Parameter& parameter = *slice.parameter;
      const BlockRange blocks = slice.within(topology_.blocks_of(parameter, shard));
      if (blocks.begin == blocks.end) continue;
      const std::int64_t first = blocks.begin * parameter.settings.block_size;
      const std::int64_t numel =
          std::min(blocks.end * parameter.settings.block_size, parameter.numel) - first;
      pieces_.push_back({.settings = parameter.settings,
                         .numel = numel,
                         .key = parameter.key,
                         .first_block = blocks.begin,
                         .tensor_offset = slice.tensor_offset + first * value_bytes,
                         .raw_offset = next.raw,
                         .packed_offset = next.packed,
                         .scales = parameter.scales});
      ++next.piece;
      next.raw += numel * value_bytes;
      next.packed += codec::packed_size(parameter.settings, dtype, numel);
    }
  }
  starts_.push_back(next);
}

bool Plan::pad(const SegmentLimits& room) {
  const int shards = topology_.shard_count();
  std::int64_t raw = 0;
  std::int64_t packed = 0;
  for (int shard = 0; shard < shards; ++shard) {
    raw = std::max<std::int64_t>(raw, aligned(size({shard, shard + 1}, codec::Form::kRaw)));
    packed = std::max<std::int64_t>(packed, aligned(size({shard, shard + 1})));
  }
  if (shards * raw > room.raw_bytes || shards * packed > room.packed_bytes) return false;

  for (int shard = 0; shard <= shards; ++shard) {
    Start& start = starts_[shard];
    for (std::size_t piece = start.piece; shard < shards && piece < starts_[shard + 1].piece; ++piece) {
      pieces_[piece].raw_offset += shard * raw - start.raw;
      pieces_[piece].packed_offset += shard * packed - start.packed;
    }
    start = {start.piece, shard * raw, shard * packed};
  }
  return true;
}

void Plan::list_messages() {
  const auto add = [this](std::vector<PlannedMessage>& planned, int peer, ShardRange shards, std::size_t at,
                          codec::Form form = codec::Form::kPacked) {
    if (size(shards, form) > 0) planned.push_back({peer, shards, at, size(shards, form)});
  };
  for (Exchange* exchange : {&offers_, &host_sums_, &totals_, &relays_}) {
    exchange->sends.clear();
    exchange->receives.clear();
  }
  const ShardRange part = topology_.part();
  const ShardRange owned = topology_.owned();
  offers_.stride = aligned(size(part, offer_form_));
  host_sums_.stride = totals_.stride = aligned(size(owned));
  relays_.stride = size(part);

  for (const auto& [rank, member, theirs] : topology_.neighbours()) {
    if (rank == topology_.rank()) continue;
    add(offers_.sends, rank, theirs, offset(theirs, offer_form_), offer_form_);
    add(offers_.receives, rank, part, member * offers_.stride, offer_form_);
    add(relays_.sends, rank, part, offset(part));
    add(relays_.receives, rank, theirs, offset(theirs));
  }
  for (const auto& [rank, host, theirs, ours] : topology_.partners()) {
    add(host_sums_.sends, rank, theirs, offset(theirs) - offset(part));
    // A host's messages lie side by side, so that together they are one source for the sum.
    add(host_sums_.receives, rank, ours, host * host_sums_.stride + offset(ours) - offset(owned));
    add(totals_.sends, rank, ours, offset(ours) - offset(part));
    add(totals_.receives, rank, theirs, offset(theirs) - offset(part));
  }
}

}  // namespace cgx::collective
