#include "ops/collective/layout.h"

#include <algorithm>

namespace cgx::collective {

void Layout::assign(const Topology& topology, std::span<const Slice> slices, codec::Dtype dtype) {
  const auto value_bytes = static_cast<std::int64_t>(codec::size_of(dtype));
  pieces_.clear();
  starts_.clear();
  Start next;
  for (int shard = 0; shard < topology.shard_count(); ++shard) {
    starts_.push_back(next);
    for (const Slice& slice : slices) {
      const Parameter& parameter = *slice.parameter;
      const BlockRange blocks = slice.within(topology.blocks_of(parameter, shard));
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
                         .packed_offset = next.packed});
      ++next.piece;
      next.raw += numel * value_bytes;
      next.packed += codec::packed_size(parameter.settings, dtype, numel);
    }
  }
  starts_.push_back(next);
}

}  // namespace cgx::collective
