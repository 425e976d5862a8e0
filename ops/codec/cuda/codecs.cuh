#pragma once

// Each codec's `encode` and `decode`, for the values that a group of threads holds. The arithmetic is
// format.h's, in the reference's order.

#include "ops/codec/cuda/memory.cuh"

namespace cgx::codec::cuda {

// What a group works on: a block, or up to kTileValues of a longer minmax block.
struct BlockPart {
  ThreadGroup group;
  int bits;
  Dtype dtype;
  int start;  // within the block
  int count;  // 0 for a group that lies beyond the last block

  // A hadamard block has codes for its padding too.
  CGX_DEVICE int padded_count() const { return count > 0 ? group.size * kThreadValues : 0; }
  CGX_DEVICE bool writes_header() const { return count > 0 && start == 0 && group.lane == 0; }
  CGX_DEVICE std::int64_t minmax_codes_offset() const {
    return minmax::kHeaderBytes + code_bytes(start, bits);
  }
};

// A block that is longer than a tile is evaluated twice: once to survey it, and once for its codes.
struct Pass {
  bool surveys;
  bool writes;
  minmax::Range range;  // of this thread's values so far
};

CGX_DEVICE void decode(Hadamard /*codec*/, const std::byte* block, std::uint64_t seed, const BlockPart& part,
                       Values& values) {
  const float header = part.count > 0 ? *reinterpret_cast<const float*>(block) : 0;
  QuadCodes codes;
  load_codes(block + hadamard::kHeaderBytes, part.bits, part.padded_count(), part.group, codes);
  const hadamard::Levels levels = hadamard::levels_for(part.bits);
  CGX_UNROLL
  for (int i = 0; i < kThreadValues; ++i) {
    values[i] = hadamard::signed_level(levels, part.bits, code_of(codes, i, part.bits));
  }

  CGX_KEEP_LOOP
  for (int round = any_in_warp(header < 0) ? 1 : 0; round >= 0; --round) {
    const bool active = round == 0 || header < 0;
    transform(values, part.group, active);
    flip_signs(values, part.group, seed, round, active);
  }

  if (header == 0 || !is_finite(header)) {
    CGX_UNROLL
    for (int i = 0; i < kThreadValues; ++i) values[i] = header == 0 ? 0 : NAN;
  } else {
    const float limit = largest_finite(part.dtype);
    CGX_UNROLL
    for (int i = 0; i < kThreadValues; ++i) values[i] = saturate(values[i] * fabsf(header), limit);
  }
}

CGX_DEVICE hadamard::Energy energy_of(const Values& values, const ThreadGroup& group) {
  ProductSum squares;
  CGX_UNROLL
  for (int i = 0; i < kThreadValues; ++i) squares.add(i, values[i], values[i]);
  return {squares.total(group), squares.peak(group)};
}

CGX_DEVICE void encode(Hadamard /*codec*/, Values& values, std::uint64_t seed, const BlockPart& part,
                       Pass& /*pass*/, std::byte* block) {
  const ThreadGroup& group = part.group;
  if (part.count < group.size * kThreadValues) {
    CGX_UNROLL
    for (int i = 0; i < kThreadValues; ++i) values[i] = group.holds(i, part.count) ? values[i] : 0;
  }

  hadamard::Energy energy = energy_of(values, group);
  float prescale = 1;
  bool overflows = false;
  bool has_codes = true;
  if (any_in_warp(!hadamard::is_ordinary(energy, part.dtype))) {
    float largest = 0;
    CGX_UNROLL
    for (int i = 0; i < kThreadValues; ++i) largest = larger(fabsf(values[i]), largest);
    largest = group.largest(largest);
    overflows = hadamard::overflows(energy, largest, part.dtype);
    has_codes = !overflows && largest != 0;
    prescale = hadamard::prescale_for(energy);
    CGX_UNROLL
    for (int i = 0; i < kThreadValues; ++i) values[i] *= prescale;
    energy = energy_of(values, group);
  }

  const int rounds = hadamard::rounds_for(energy);
  const int warp_rounds = any_in_warp(rounds == 2) ? 2 : 1;
  CGX_KEEP_LOOP
  for (int round = 0; round < warp_rounds; ++round) {
    flip_signs(values, group, seed, round, round < rounds);
    transform(values, group, round < rounds);
  }

  const hadamard::Levels levels = hadamard::levels_for(part.bits);
  const hadamard::Quantizer quantizer =
      hadamard::quantizer_for(levels, part.bits, energy, group.size * kThreadValues, rounds);
  QuadCodes codes = {};
  ProductSum overlap;
  if (has_codes) {
    CGX_UNROLL
    for (int i = 0; i < kThreadValues; ++i) {
      const int magnitude = quantizer.magnitude(values[i]);
      const unsigned sign = __float_as_uint(values[i]) >> 31 << (part.bits - 1);
      codes[i / 4] |= (sign | magnitude) << (i % 4 * part.bits);
      overlap.add(i, fabsf(values[i]), hadamard::level(levels, magnitude));
    }
  }
  const float header = hadamard::header_for(energy, overlap.total(group), prescale, rounds);
  if (part.writes_header()) *reinterpret_cast<float*>(block) = has_codes ? header : overflows ? NAN : 0;
  store_codes(codes, part.bits, part.padded_count(), group, block + hadamard::kHeaderBytes);
}

CGX_DEVICE void decode(MinMax /*codec*/, const std::byte* block, std::uint64_t /*seed*/,
                       const BlockPart& part, Values& values) {
  const auto header =
      part.count > 0 ? *reinterpret_cast<const minmax::BlockHeader*>(block) : minmax::BlockHeader{};
  QuadCodes codes;
  load_codes(block + part.minmax_codes_offset(), part.bits, part.count, part.group, codes);
  const float limit = largest_finite(part.dtype);
  CGX_UNROLL
  for (int i = 0; i < kThreadValues; ++i) {
    const float value = saturate(minmax::value_of(header, code_of(codes, i, part.bits)), limit);
    values[i] = minmax::is_finite(header) ? value : NAN;
  }
}

CGX_DEVICE void encode(MinMax /*codec*/, const Values& values, std::uint64_t /*seed*/, const BlockPart& part,
                       Pass& pass, std::byte* block) {
  const ThreadGroup& group = part.group;
  minmax::Range& own = pass.range;
  if (pass.surveys) {
    CGX_UNROLL
    for (int i = 0; i < kThreadValues; ++i) {
      if (!group.holds(i, part.count)) continue;
      own = {smaller(values[i], own.low), larger(values[i], own.high), own.has_nan || !is_finite(values[i])};
    }
  }
  if (!pass.writes) return;

  const minmax::Range range = {-group.largest(-own.low), group.largest(own.high),
                               group.largest(own.has_nan ? 1 : 0) != 0};
  const minmax::Quantizer quantizer = minmax::quantizer_for(part.bits, range, part.dtype);
  QuadCodes codes = {};
  CGX_UNROLL
  for (int i = 0; i < kThreadValues; ++i) {
    if (quantizer.needs_codes() && group.holds(i, part.count))
      codes[i / 4] |= quantizer.code(values[i]) << (i % 4 * part.bits);
  }
  if (part.writes_header()) *reinterpret_cast<minmax::BlockHeader*>(block) = quantizer.header;
  store_codes(codes, part.bits, part.count, group, block + part.minmax_codes_offset());
}

}  // namespace cgx::codec::cuda
