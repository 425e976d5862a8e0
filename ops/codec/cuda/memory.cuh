#pragma once

// Moves a group's plain values and codes between memory and registers. `count` is how many the group has:
// places beyond it read as zero and are not written.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "ops/codec/cuda/group.cuh"

namespace cgx::codec::cuda {

// A thread's plain values as they are stored, one in each word. There may be anything above a 16-bit one.
using Elements = unsigned[kThreadValues];

// A thread's codes. Each word has those of a quad, side by side in its low bits as they are in the stream.
using QuadCodes = unsigned[kQuads];

// A thread's 16-bit values, a quad in each pair of words.
using HalfQuads = uint2[kQuads];

// Whether the group is full, and its values start on a multiple of `bytes`.
CGX_DEVICE bool moves_by(std::size_t bytes, const void* address, int count, const ThreadGroup& group) {
  return (reinterpret_cast<std::uintptr_t>(address) & (bytes - 1)) == 0 &&
         count == group.size * kThreadValues;
}

// Sixteen bytes hold two quads of 16-bit values, which belong to neighbouring threads. So the even thread
// moves both threads' even quads, and the odd one their odd quads. This is where they lie, in 16 bytes.
CGX_DEVICE int octet_of(int even_quad, const ThreadGroup& group) {
  return group.quad(even_quad + (group.lane & 1)) >> 1;
}

// Turns the quads that a thread moves into its own, or back. A thread that is alone trades with itself.
CGX_DEVICE void trade(HalfQuads& quads, const ThreadGroup& group) {
  const bool odd = (group.lane & 1) != 0;
  const int stride = group.size > 1 ? 1 : 0;
  CGX_UNROLL
  for (int own = 0; own < kQuads; own += 2) {
    uint2 traded = odd ? uint2(quads[own]) : uint2(quads[own + 1]);
    traded.x = __shfl_xor_sync(kWholeWarp, traded.x, stride);
    traded.y = __shfl_xor_sync(kWholeWarp, traded.y, stride);
    if (odd) quads[own] = traded;
    if (!odd) quads[own + 1] = traded;
  }
}

template <typename Element>
CGX_DEVICE void load_singly(const std::byte* from, int count, const ThreadGroup& group, Elements& elements) {
  CGX_UNROLL
  for (int i = 0; i < kThreadValues; ++i) {
    elements[i] =
        group.holds(i, count) ? (reinterpret_cast<const Element*>(from) + 4 * group.quad(i / 4))[i % 4] : 0;
  }
}

template <typename Element>
CGX_DEVICE void store_singly(const Elements& elements, int count, const ThreadGroup& group, std::byte* to) {
  CGX_UNROLL
  for (int i = 0; i < kThreadValues; ++i) {
    if (group.holds(i, count))
      (reinterpret_cast<Element*>(to) + 4 * group.quad(i / 4))[i % 4] = static_cast<Element>(elements[i]);
  }
}

CGX_DEVICE void unpack(int own, uint4 quad, Elements& elements) {
  elements[4 * own] = quad.x;
  elements[4 * own + 1] = quad.y;
  elements[4 * own + 2] = quad.z;
  elements[4 * own + 3] = quad.w;
}

CGX_DEVICE void load_floats(const std::byte* from, int count, const ThreadGroup& group, Elements& elements) {
  if (!moves_by(16, from, count, group)) return load_singly<std::uint32_t>(from, count, group, elements);
  CGX_UNROLL
  for (int own = 0; own < kQuads; ++own)
    unpack(own, reinterpret_cast<const uint4*>(from)[group.quad(own)], elements);
}

CGX_DEVICE void load_halves(const std::byte* from, int count, const ThreadGroup& group, Elements& elements) {
  HalfQuads quads;
  if (!any_in_warp(!moves_by(16, from, count, group))) {
    CGX_UNROLL
    for (int own = 0; own < kQuads; own += 2) {
      const uint4 octet = reinterpret_cast<const uint4*>(from)[octet_of(own, group)];
      quads[own] = {octet.x, octet.y};
      quads[own + 1] = {octet.z, octet.w};
    }
    trade(quads, group);
  } else {
    if (!moves_by(8, from, count, group)) return load_singly<std::uint16_t>(from, count, group, elements);
    CGX_UNROLL
    for (int own = 0; own < kQuads; ++own) quads[own] = reinterpret_cast<const uint2*>(from)[group.quad(own)];
  }
  CGX_UNROLL
  for (int own = 0; own < kQuads; ++own)
    unpack(own, {quads[own].x, quads[own].x >> 16, quads[own].y, quads[own].y >> 16}, elements);
}

CGX_DEVICE void store_floats(const Elements& elements, int count, const ThreadGroup& group, std::byte* to) {
  if (!moves_by(16, to, count, group)) return store_singly<std::uint32_t>(elements, count, group, to);
  CGX_UNROLL
  for (int i = 0; i < kThreadValues; i += 4)
    reinterpret_cast<uint4*>(to)[group.quad(i / 4)] = {elements[i], elements[i + 1], elements[i + 2],
                                                       elements[i + 3]};
}

CGX_DEVICE void store_halves(const Elements& elements, int count, const ThreadGroup& group, std::byte* to) {
  const auto pair = [&](int i) { return (elements[i] & 0xffff) | elements[i + 1] << 16; };
  HalfQuads quads;
  CGX_UNROLL
  for (int own = 0; own < kQuads; ++own) quads[own] = {pair(4 * own), pair(4 * own + 2)};
  if (!any_in_warp(!moves_by(16, to, count, group))) {
    trade(quads, group);
    CGX_UNROLL
    for (int own = 0; own < kQuads; own += 2)
      reinterpret_cast<uint4*>(to)[octet_of(own, group)] = {quads[own].x, quads[own].y, quads[own + 1].x,
                                                            quads[own + 1].y};
  } else {
    if (!moves_by(8, to, count, group)) return store_singly<std::uint16_t>(elements, count, group, to);
    CGX_UNROLL
    for (int own = 0; own < kQuads; ++own) reinterpret_cast<uint2*>(to)[group.quad(own)] = quads[own];
  }
}

CGX_DEVICE void widen(const Elements& elements, Dtype dtype, Values& values) {
  if (dtype == Dtype::kFloat16) {
    CGX_UNROLL
    for (int i = 0; i < kThreadValues; ++i) values[i] = __half2float(__ushort_as_half(elements[i]));
  } else {
    const int shift = dtype == Dtype::kBFloat16 ? 16 : 0;
    CGX_UNROLL
    for (int i = 0; i < kThreadValues; ++i) values[i] = __uint_as_float(elements[i] << shift);
  }
}

CGX_DEVICE void narrow(const Values& values, Dtype dtype, Elements& elements) {
  if (dtype == Dtype::kFloat16) {
    CGX_UNROLL
    for (int i = 0; i < kThreadValues; ++i) elements[i] = __half_as_ushort(__float2half_rn(values[i]));
  } else if (dtype == Dtype::kBFloat16) {
    CGX_UNROLL
    for (int i = 0; i < kThreadValues; ++i)
      elements[i] = __bfloat16_as_ushort(__float2bfloat16_rn(values[i]));
  } else {
    CGX_UNROLL
    for (int i = 0; i < kThreadValues; ++i) elements[i] = __float_as_uint(values[i]);
  }
}

CGX_DEVICE void round_to(Dtype dtype, Values& values) {
  if (dtype == Dtype::kFloat32) return;
  Elements elements;
  narrow(values, dtype, elements);
  widen(elements, dtype, values);
}

// Leaves anything above each quad's codes.
CGX_DEVICE void load_codes(const std::byte* from, int bits, int count, const ThreadGroup& group,
                           QuadCodes& codes) {
  const auto* words = reinterpret_cast<const unsigned*>(from);
  const auto word_count = static_cast<unsigned>(code_bytes(count, bits) / 4);
  CGX_UNROLL
  for (int own = 0; own < kQuads; ++own) {
    const unsigned start = group.quad(own) * 4 * bits;
    const unsigned word = start / 32;
    const bool straddles = start % 32 + 4 * bits > 32;
    codes[own] = __funnelshift_r(word < word_count ? words[word] : 0,
                                 straddles && word + 1 < word_count ? words[word + 1] : 0, start % 32);
  }
}

CGX_DEVICE unsigned code_of(const QuadCodes& codes, int own_value, int bits) {
  return (codes[own_value / 4] >> (own_value % 4 * bits)) & ((1U << bits) - 1);
}

// The threads trade quads so that each has 32 neighbouring codes, which fill whole words at any width.
CGX_DEVICE void store_codes(const QuadCodes& codes, int bits, int count, const ThreadGroup& group,
                            std::byte* to) {
  __shared__ unsigned traded[kWarpsPerLaunchBlock * kWarpSize * kQuads];
  unsigned* const of_group = traded + (threadIdx.x - group.lane) * kQuads;
  CGX_UNROLL
  for (int own = 0; own < kQuads; ++own) of_group[group.quad(own)] = codes[own];
  __syncwarp();

  const auto word_count = static_cast<int>(code_bytes(count, bits) / 4);
  int word = group.lane * bits;
  std::uint64_t pending = 0;
  int pending_bits = 0;
  CGX_UNROLL
  for (int quad = 0; quad < kQuads; ++quad) {
    pending |= std::uint64_t{of_group[group.lane * kQuads + quad]} << pending_bits;
    pending_bits += 4 * bits;
    if (pending_bits < 32) continue;
    if (word < word_count) reinterpret_cast<unsigned*>(to)[word] = static_cast<unsigned>(pending);
    ++word;
    pending >>= 32;
    pending_bits -= 32;
  }
  __syncwarp();
}

}  // namespace cgx::codec::cuda
