#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "ops/codec/combine.h"

namespace cgx::collective {

// A segment holds whole blocks, so this bounds the scratch memory.
inline constexpr std::int64_t kMaxBlockSize = 65536;

inline void check_block_size(std::int64_t size) {
  if (size <= kMaxBlockSize) return;
  throw std::invalid_argument("block_size must be at most " + std::to_string(kMaxBlockSize) +
                              " in an all-reduce, got " + std::to_string(size));
}

// A run of values that is packed and sharded by itself. Its result depends on its key and not on its
// neighbours, so it does not change when DDP rebuilds its buckets.
struct Parameter {
  std::int64_t numel = 0;
  codec::Settings settings;
  std::uint64_t key = 0;
  // Optional, and only for compressed values. The codes lie on the tensor's device. They must be the same on
  // every rank from the time that the pipeline starts on this reduction, and are not read before.
  codec::Scales scales{};

  std::int64_t blocks() const { return (numel + settings.block_size - 1) / settings.block_size; }
};

// One all-reduce: every rank's values are replaced by their sum over ranks, divided by `divisor`.
// All but `data` must be the same on every rank.
struct Reduction {
  std::byte* data = nullptr;
  codec::Dtype dtype = codec::Dtype::kFloat32;
  std::vector<Parameter> parameters;  // back to back, from `data` on
  float divisor = 1;
  std::uint64_t seed = 0;

  std::size_t raw_bytes() const {
    std::size_t bytes = 0;
    for (const Parameter& parameter : parameters) bytes += parameter.numel * codec::size_of(dtype);
    return bytes;
  }

  std::size_t packed_bytes() const {
    std::size_t bytes = 0;
    for (const Parameter& each : parameters) bytes += codec::packed_size(each.settings, dtype, each.numel);
    return bytes;
  }
};

}  // namespace cgx::collective
