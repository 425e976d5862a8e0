#pragma once

// Both codecs for the values that a group holds. The arithmetic is format.h's, in the reference's order.

#include "ops/codec/cuda/memory.cuh"

namespace cgx::codec::cuda {

// What a group works on: a block, or up to kTileValues of a longer minmax block.
struct Chunk {
  Group group;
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

CGX_DEVICE void decode_hadamard(const std::byte* block, std::uint64_t seed, const Chunk& chunk,
                                Values& values) {
  const float header = chunk.count > 0 ? *reinterpret_cast<const float*>(block) : 0;
  QuadCodes codes;
  load_codes(block + hadamard::kHeaderBytes, chunk.bits, chunk.padded_count(), chunk.group, codes);
  const hadamard::Levels levels = hadamard::levels_for(chunk.bits);
  CGX_UNROLL
  for (int i = 0; i < kThreadValues; ++i) {
    values[i] = hadamard::signed_level(levels, chunk.bits, code_of(codes, i, chunk.bits));
  }

  CGX_KEEP_LOOP
  for (int round = any_in_warp(header < 0) ? 1 : 0; round >= 0; --round) {
    const bool active = round == 0 || header < 0;
    transform(values, chunk.group, active);
    flip_signs(values, chunk.group, seed, round, active);
  }

  if (header == 0 || !is_finite(header)) {
    CGX_UNROLL
    for (int i = 0; i < kThreadValues; ++i) values[i] = header == 0 ? 0 : NAN;
  } else {
    const float limit = largest_finite(chunk.dtype);
    CGX_UNROLL
    for (int i = 0; i < kThreadValues; ++i) values[i] = saturate(values[i] * fabsf(header), limit);
  }
}

CGX_DEVICE hadamard::Energy energy_of(const Values& values, const Group& group) {
  ProductSum squares;
  CGX_UNROLL
  for (int i = 0; i < kThreadValues; ++i) squares.add(i, values[i], values[i]);
  return {squares.total(group), squares.peak(group)};
}

CGX_DEVICE void encode_hadamard(Values& values, std::uint64_t seed, const Chunk& chunk, std::byte* block) {
  const Group& group = chunk.group;
  if (chunk.count < group.size * kThreadValues) {
    CGX_UNROLL
    for (int i = 0; i < kThreadValues; ++i) values[i] = group.holds(i, chunk.count) ? values[i] : 0;
  }

  hadamard::Energy energy = energy_of(values, group);
  float prescale = 1;
  bool overflows = false;
  bool has_codes = true;
  if (any_in_warp(!hadamard::is_ordinary(energy, chunk.dtype))) {
    float largest = 0;
    CGX_UNROLL
    for (int i = 0; i < kThreadValues; ++i) largest = larger(fabsf(values[i]), largest);
    largest = group.largest(largest);
    overflows = hadamard::overflows(energy, largest, chunk.dtype);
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

  const hadamard::Levels levels = hadamard::levels_for(chunk.bits);
  const hadamard::Quantizer quantizer =
      hadamard::quantizer_for(levels, chunk.bits, energy, group.size * kThreadValues, rounds);
  QuadCodes codes = {};
  ProductSum overlap;
  if (has_codes) {
    CGX_UNROLL
    for (int i = 0; i < kThreadValues; ++i) {
      const int magnitude = quantizer.magnitude(values[i]);
      const unsigned sign = __float_as_uint(values[i]) >> 31 << (chunk.bits - 1);
      codes[i / 4] |= (sign | magnitude) << (i % 4 * chunk.bits);
      overlap.add(i, fabsf(values[i]), hadamard::level(levels, magnitude));
    }
  }
  const float header = hadamard::header_for(energy, overlap.total(group), prescale, rounds);
  if (chunk.writes_header()) *reinterpret_cast<float*>(block) = has_codes ? header : overflows ? NAN : 0;
  store_codes(codes, chunk.bits, chunk.padded_count(), group, block + hadamard::kHeaderBytes);
}

CGX_DEVICE void decode_minmax(const std::byte* block, const Chunk& chunk, Values& values) {
  const auto header = chunk.count > 0 ? *reinterpret_cast<const minmax::Header*>(block) : minmax::Header{};
  QuadCodes codes;
  load_codes(block + chunk.minmax_codes_offset(), chunk.bits, chunk.count, chunk.group, codes);
  const float limit = largest_finite(chunk.dtype);
  CGX_UNROLL
  for (int i = 0; i < kThreadValues; ++i) {
    const float value = saturate(minmax::value_of(header, code_of(codes, i, chunk.bits)), limit);
    values[i] = minmax::is_finite(header) ? value : NAN;
  }
}

// `range` is that of this thread's values alone.
CGX_DEVICE void widen_range(const Values& values, const Chunk& chunk, minmax::Range& range) {
  CGX_UNROLL
  for (int i = 0; i < kThreadValues; ++i) {
    if (!chunk.group.holds(i, chunk.count)) continue;
    range = {smaller(values[i], range.low), larger(values[i], range.high),
             range.has_nan || !is_finite(values[i])};
  }
}

CGX_DEVICE void encode_minmax(const Values& values, const minmax::Range& own_range, const Chunk& chunk,
                              std::byte* block) {
  const Group& group = chunk.group;
  const minmax::Range range = {-group.largest(-own_range.low), group.largest(own_range.high),
                               group.largest(own_range.has_nan ? 1 : 0) != 0};
  const minmax::Quantizer quantizer = minmax::quantizer_for(chunk.bits, range, chunk.dtype);
  QuadCodes codes = {};
  CGX_UNROLL
  for (int i = 0; i < kThreadValues; ++i) {
    if (quantizer.needs_codes() && group.holds(i, chunk.count))
      codes[i / 4] |= quantizer.code(values[i]) << (i % 4 * chunk.bits);
  }
  if (chunk.writes_header()) *reinterpret_cast<minmax::Header*>(block) = quantizer.header;
  store_codes(codes, chunk.bits, chunk.count, group, block + chunk.minmax_codes_offset());
}

}  // namespace cgx::codec::cuda
