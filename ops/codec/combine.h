#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "ops/codec/settings.h"

namespace cgx::codec {

// A parameter as a matrix, with one byte for the scale of each row and then of each column. See scales.h.
struct Scales {
  std::uint8_t* codes = nullptr;  // null if values are packed as they are
  std::int64_t rows = 0;
  std::int64_t columns = 0;

  constexpr std::int64_t size() const { return rows + columns; }
};

// A run of blocks from one parameter, and where it lies in each form that values take. Only the last block
// of a parameter can be short.
struct Piece {
  Settings settings;
  std::int64_t numel = 0;
  std::uint64_t key = 0;           // names the parameter
  std::int64_t first_block = 0;    // counted from the parameter's start
  std::int64_t tensor_offset = 0;  // all three in bytes
  std::int64_t raw_offset = 0;
  std::int64_t packed_offset = 0;
  // Values are divided by these as they are read from a tensor, and multiplied as they are written to one.
  // Either result is rounded to the dtype.
  Scales scales{};
};

enum class Form : std::uint8_t {
  kTensor,  // plain values, in the user's tensor
  kRaw,     // plain values, in a message
  kPacked,  // in a message, packed as each piece's settings say; an exact piece holds plain values
};

// A piece lies at `data + offset - origin`, with the piece's offset for this form, aligned to its dtype.
// A packed block's random signs follow from `seed`, the piece's key and the block's number, and nothing else.
template <typename Byte>
struct Operand {
  Form form = Form::kTensor;
  Byte* data = nullptr;
  std::int64_t origin = 0;
  std::uint64_t seed = 0;
  float weight = 1;  // of a source: a power of two
};
using Source = Operand<const std::byte>;
using Destination = Operand<std::byte>;

// The one kernel: destination = (sum of weight * source, in float32 and in the order given) / divisor,
// block by block in a single pass. From a tensor to packed form it encodes, the other way it decodes, and
// with several sources it is the fused decode-sum-encode. A plain destination may be one of the sources.
// Allocates nothing and uses this thread alone. The result is the same, bit for bit, on every processor and
// however pieces are cut, except for the sign and payload of a NaN that plain values sum to.
void combine(std::span<const Piece> pieces, Dtype dtype, std::span<const Source> sources, float divisor,
             const Destination& destination);

// A well-mixed hash of two numbers, from which all seeds are derived.
constexpr std::uint64_t mix(std::uint64_t seed, std::uint64_t value) {
  std::uint64_t hash = seed + 0x9e3779b97f4a7c15 * (value + 1);
  hash = (hash ^ (hash >> 30)) * 0xbf58476d1ce4e5b9;
  hash = (hash ^ (hash >> 27)) * 0x94d049bb133111eb;
  return hash ^ (hash >> 31);
}

}  // namespace cgx::codec
