#pragma once

// The packed format and the arithmetic that defines it (docs/codecs.md describes both in prose). The scalar
// reference, the vector kernels and the CUDA kernel all take their per-block decisions from here. Whatever
// includes this file to compute must be compiled without contraction: a multiply-add is fused only where it
// says so.

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "ops/codec/combine.h"

#ifdef __CUDACC__
#define CGX_PORTABLE __host__ __device__ __forceinline__
#else
#define CGX_PORTABLE inline
#endif

namespace cgx::codec {

static_assert(std::endian::native == std::endian::little, "The packed format is read and written in place");

// A codec as a type, which picks its kernels by overloading.
template <Codec>
struct CodecTag {};
using Hadamard = CodecTag<Codec::kHadamard>;
using MinMax = CodecTag<Codec::kMinMax>;

// Calls `visit` with the codec's tag. No kernel, on a CPU or a GPU, tells codecs apart in any other way.
template <std::size_t Index = 0, typename Visit>
CGX_PORTABLE void with_codec(Codec codec, Visit visit) {
  if constexpr (Index + 1 < kCodecs.size()) {
    if (codec != static_cast<Codec>(Index)) return with_codec<Index + 1>(codec, visit);
  }
  visit(CodecTag<static_cast<Codec>(Index)>());
}

constexpr std::int64_t divide_up(std::int64_t count, std::int64_t size) {
  return (count + size - 1) / size;
}

// A block's codes are one little-endian stream of bits, padded with zeros to whole 32-bit words.
constexpr std::int64_t code_bytes(std::int64_t count, int bits) {
  return divide_up(count * bits, 32) * 4;
}

// Decoded values saturate here, so that quantization noise cannot turn a finite value into inf.
constexpr float largest_finite(Dtype dtype) {
  return dtype == Dtype::kFloat16 ? 65504.0F : dtype == Dtype::kBFloat16 ? 0x1.fep127F : FLT_MAX;
}

// The smallest magnitude that rounds to inf. A block that holds one is packed as non-finite.
constexpr float overflow_threshold(Dtype dtype) {
  return dtype == Dtype::kFloat16 ? 65520.0F : dtype == Dtype::kBFloat16 ? 0x1.ffp127F : INFINITY;
}

CGX_PORTABLE bool is_finite(float value) {
  return fabsf(value) <= FLT_MAX;
}

constexpr float smaller(float first, float second) {
  return first < second ? first : second;
}

constexpr float larger(float first, float second) {
  return first > second ? first : second;
}

CGX_PORTABLE float saturate(float value, float limit) {
  return smaller(larger(value, -limit), limit);
}

// Whether multiplying by 1 / divisor gives the same bits as dividing.
constexpr bool has_exact_reciprocal(float divisor) {
  return divisor >= 1 && divisor <= 0x1p100F && (std::bit_cast<std::uint32_t>(divisor) & 0x7fffff) == 0;
}

namespace hadamard {

inline constexpr int kMinSize = traits_of(Codec::kHadamard).min_block_size;
inline constexpr int kMaxSize = traits_of(Codec::kHadamard).max_block_size;
inline constexpr int kHeaderBytes = traits_of(Codec::kHadamard).header_bytes;

// `parameter_seed` is mix(seed, key).
constexpr std::uint64_t block_seed(std::uint64_t parameter_seed, std::int64_t block) {
  return mix(parameter_seed, static_cast<std::uint64_t>(block));
}

// In each round, value i changes sign if bit i % 64 of word i / 64 is set.
constexpr std::uint64_t sign_word(std::uint64_t seed, int round, int word) {
  return mix(seed, static_cast<std::uint64_t>(round) * (kMaxSize / 64) + word);
}

// A code is a sign bit above a magnitude m, and stands for max(2m + 1, slope * m - offset): one run of even
// steps near zero and a coarser one in the tails. That comes close to the Lloyd-Max levels for a Gaussian
// of deviation `deviation`, and needs neither a search nor a table.
struct Levels {
  float slope;
  float offset;
  float deviation;
};

constexpr Levels levels_for(int bits) {
  if (bits == 1) return {2, -1, 1};
  if (bits == 2) return {3.125F, -0.25F, 2};
  if (bits == 3) return {3.125F, 1.125F, 3.875F};
  if (bits == 4) return {3.75F, 7.375F, 7};
  if (bits == 5) return {4.5F, 27, 12.75F};
  if (bits == 6) return {5.5F, 85.75F, 24.25F};
  if (bits == 7) return {6, 197.375F, 46};
  return {6, 395.75F, 87};
}

constexpr float level(const Levels& levels, int magnitude) {
  const auto steps = static_cast<float>(magnitude);
  return larger(2 * steps + 1, levels.slope * steps - levels.offset);
}

CGX_PORTABLE float signed_level(const Levels& levels, int bits, unsigned code) {
  const unsigned sign = 1U << (bits - 1);
  const float value = level(levels, static_cast<int>(code & (sign - 1)));
  return (code & sign) != 0 ? -value : value;
}

// A sum of products over a block is taken in one order everywhere. Term i of `size / kQuarters` partial sums
// starts at zero and takes the products at place i of each quarter in turn, by fused multiply-add. Then the
// partial sums are folded: their upper half is added to their lower half until one is left.
inline constexpr int kQuarters = 4;

// A block's sum of squares, and the largest of its partial sums.
struct Energy {
  float total;
  float peak;
};

// Nearly all blocks are. The others may be all zeros, hold a value that overflows, or need a prescale.
CGX_PORTABLE bool is_ordinary(const Energy& energy, Dtype dtype) {
  const float threshold = smaller(overflow_threshold(dtype), 0x1p40F);
  return energy.total >= 0x1p-80F && energy.total < threshold * threshold;
}

// `largest` is the largest magnitude in the block, and may be anything if there is a NaN.
CGX_PORTABLE bool overflows(const Energy& energy, float largest, Dtype dtype) {
  return !(energy.total >= 0) || largest >= overflow_threshold(dtype);
}

// What to multiply a block by so that its squares neither overflow nor vanish.
CGX_PORTABLE float prescale_for(const Energy& energy) {
  if (energy.total < 0x1p-80F) return 0x1p90F;
  return energy.total < 0x1p80F ? 1 : 0x1p-80F;
}

// One round does not make a block Gaussian when a few values hold most of it, and the result would be biased.
CGX_PORTABLE int rounds_for(const Energy& energy) {
  return energy.peak * 8 > energy.total ? 2 : 1;
}

// Finds the magnitude nearest to a transformed value, by inverting both runs of levels.
struct Quantizer {
  float fine;
  float coarse;
  float coarse_start;
  float top;

  CGX_PORTABLE int magnitude(float value) const {
    const float size = fabsf(value);
    return static_cast<int>(smaller(smaller(size * fine, fmaf(size, coarse, coarse_start)), top));
  }
};

CGX_PORTABLE Quantizer quantizer_for(const Levels& levels, int bits, const Energy& energy, int size,
                                     int rounds) {
  // The transform is not normalised: each round multiplies the energy by the size.
  const float variance = rounds == 2 ? energy.total * static_cast<float>(size) : energy.total;
  const float gain = levels.deviation / sqrtf(variance);
  return {gain * 0.5F, gain * (1 / levels.slope), levels.offset / levels.slope + 0.5F,
          static_cast<float>((1 << (bits - 1)) - 1)};
}

// The header is the scale that makes the error orthogonal to the block, negated after two rounds. It is 0 for
// a block of zeros and NaN for a non-finite one. `overlap` is the sum of transformed value times level.
CGX_PORTABLE float header_for(const Energy& energy, float overlap, float prescale, int rounds) {
  const float unscale = prescale == 1 ? 1 : prescale > 1 ? 0x1p-90F : 0x1p80F;
  const float scale = energy.total / overlap * unscale;
  return rounds == 2 ? -scale : scale;
}

}  // namespace hadamard

namespace minmax {

inline constexpr int kHeaderBytes = traits_of(Codec::kMinMax).header_bytes;

// A code c stands for low + c * step. Both are NaN for a non-finite block.
struct BlockHeader {
  float low;
  float step;
};

struct Range {
  float low = INFINITY;
  float high = -INFINITY;
  bool has_nan = false;  // may also be set for inf
};

struct Quantizer {
  BlockHeader header;
  float steps_per_unit;

  CGX_PORTABLE bool needs_codes() const { return header.step > 0; }
  CGX_PORTABLE unsigned code(float value) const {
    // The sum is never negative, so the cast rounds to the nearest code.
    return static_cast<unsigned>((value - header.low) * steps_per_unit + 0.5F);  // NOLINT(*-roundings)
  }
};

CGX_PORTABLE Quantizer quantizer_for(int bits, const Range& range, Dtype dtype) {
  // Adding 0 turns -0 into +0: which of the two is the minimum depends on the order of comparison.
  const float low = range.low + 0.0F;
  const float width = (range.high + 0.0F) - low;
  if (range.has_nan || !is_finite(width) || larger(-low, range.high) >= overflow_threshold(dtype)) {
    return {{NAN, NAN}, 0};
  }
  const auto top = static_cast<float>((1 << bits) - 1);
  return {{low, width / top}, width > 0 ? smaller(top / width, FLT_MAX) : 0};
}

CGX_PORTABLE bool is_finite(const BlockHeader& header) {
  return codec::is_finite(header.low) && codec::is_finite(header.step);
}

CGX_PORTABLE float value_of(const BlockHeader& header, unsigned code) {
  return header.low + static_cast<float>(code) * header.step;
}

}  // namespace minmax

// How many codes a block of `count` values has.
inline int code_count(Codec codec, std::int64_t count) {
  const auto size = static_cast<unsigned>(std::max<std::int64_t>(count, traits_of(codec).min_block_size));
  return static_cast<int>(traits_of(codec).power_of_two ? std::bit_ceil(size) : count);
}

// The size of one packed block of `count` values. Not for exact settings.
inline std::int64_t block_bytes(const Settings& settings, std::int64_t count) {
  return traits_of(settings.codec).header_bytes +
         code_bytes(code_count(settings.codec, count), settings.bits);
}

// Where a piece starts in an operand.
template <typename Byte>
constexpr Byte* locate(const Operand<Byte>& operand, const Piece& piece) {
  const std::int64_t offset = operand.form == Form::kTensor ? piece.tensor_offset
                              : operand.form == Form::kRaw  ? piece.raw_offset
                                                            : piece.packed_offset;
  return operand.data + (offset - operand.origin);
}

template <typename Byte>
constexpr bool holds_codes(const Operand<Byte>& operand, const Piece& piece) {
  return operand.form == Form::kPacked && !piece.settings.exact();
}

}  // namespace cgx::codec
