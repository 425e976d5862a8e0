#pragma once

// The threads that hold one block, and what they compute together. Every thread of a warp takes part in every
// shuffle and vote: where groups differ, one that has nothing to do goes along and ignores the result.

#include <cuda_runtime.h>

#include "ops/codec/cuda/job.h"

#define CGX_DEVICE __device__ __forceinline__
// Arrays stay in registers only if every loop over them is unrolled, which nvcc does not always do to a
// range-for.
#ifdef __CUDACC__
#define CGX_UNROLL _Pragma("unroll")
#define CGX_KEEP_LOOP _Pragma("unroll 1")
#else
#define CGX_UNROLL
#define CGX_KEEP_LOOP
#endif

namespace cgx::codec::cuda {

inline constexpr unsigned kWholeWarp = 0xffffffff;
inline constexpr int kQuads = kThreadValues / 4;

// A thread's share of a block: eight quads of four neighbouring values. The group's threads take quads in
// turn, so that their accesses to memory coalesce.
using Values = float[kThreadValues];

CGX_DEVICE bool any_in_warp(bool condition) {
  return __any_sync(kWholeWarp, condition) != 0;
}

struct ThreadGroup {
  int size;
  int lane;  // this thread's place in the group

  // Where in the block this thread's quad lies, counted in quads.
  CGX_DEVICE int quad(int own_quad) const { return own_quad * size + lane; }
  // Whether this thread's value is among the block's first `count`.
  CGX_DEVICE bool holds(int own_value, int count) const {
    return own_value % 4 < count - 4 * quad(own_value / 4);
  }

  // A copy that the compiler cannot see through. Given the original, it would compute dozens of offsets ahead
  // of each loop, and spill them.
  CGX_DEVICE ThreadGroup opaque() const {
    ThreadGroup copy = *this;
    asm volatile("" : "+r"(copy.size), "+r"(copy.lane));
    return copy;
  }

  CGX_DEVICE float largest(float value) const {
    for (int stride = size / 2; stride > 0; stride /= 2)
      value = larger(__shfl_xor_sync(kWholeWarp, value, stride), value);
    return value;
  }
};

// A sum of products over a block, in the order that format.h lays down.
class ProductSum {
 public:
  // Takes a thread's values in order.
  CGX_DEVICE void add(int own_value, float first, float second) {
    sums_[own_value % kTerms] = fmaf(first, second, sums_[own_value % kTerms]);
  }

  CGX_DEVICE float total(const ThreadGroup& group) const {
    float quad[4];
    CGX_UNROLL
    for (int i = 0; i < 4; ++i) quad[i] = sums_[i] + sums_[i + 4];
    for (int stride = group.size / 2; stride > 0; stride /= 2) {
      CGX_UNROLL
      for (int i = 0; i < 4; ++i) quad[i] += __shfl_xor_sync(kWholeWarp, quad[i], stride);
    }
    return (quad[0] + quad[2]) + (quad[1] + quad[3]);
  }

  CGX_DEVICE float peak(const ThreadGroup& group) const {
    float peak = 0;
    CGX_UNROLL
    for (int i = 0; i < kTerms; ++i) peak = larger(sums_[i], peak);
    return group.largest(peak);
  }

 private:
  static constexpr int kTerms = kThreadValues / hadamard::kQuarters;
  float sums_[kTerms] = {};
};

// The stages of the transform whose pairs are in one thread, `Stride` of its values apart and on, up to
// `End`.
template <int Stride, int End>
CGX_DEVICE void transform_in_thread(Values& values) {
  if constexpr (Stride < End) {
    CGX_UNROLL
    for (int pair = 0; pair < kThreadValues / 2; ++pair) {
      const int i = pair / Stride * 2 * Stride + pair % Stride;
      const float low = values[i];
      const float high = values[i + Stride];
      values[i] = low + high;
      values[i + Stride] = low - high;
    }
    transform_in_thread<2 * Stride, End>(values);
  }
}

// The Walsh-Hadamard transform, from the shortest stride to the longest like the reference.
CGX_DEVICE void transform(Values& values, const ThreadGroup& group, bool active) {
  if (active) transform_in_thread<1, 4>(values);
  CGX_KEEP_LOOP
  for (int stride = 1; stride < group.size; stride *= 2) {
    const float sign = (group.lane & stride) == 0 ? 1 : -1;
    CGX_UNROLL
    for (int i = 0; i < kThreadValues; ++i) {
      const float other = __shfl_xor_sync(kWholeWarp, values[i], stride);
      if (active) values[i] = fmaf(values[i], sign, other);
    }
  }
  if (active) transform_in_thread<4, kThreadValues>(values);
}

// Each thread draws 32 of the block's signs, and fetches those of its own values from the others.
CGX_DEVICE void flip_signs(Values& values, const ThreadGroup& group, std::uint64_t block_seed, int round,
                           bool active) {
  const std::uint64_t word = hadamard::sign_word(block_seed, round, group.lane / 2);
  const unsigned drawn = active ? static_cast<unsigned>(word >> (group.lane % 2 * 32)) : 0;
  CGX_UNROLL
  for (int own = 0; own < kQuads; ++own) {
    const int quad = group.quad(own);
    const unsigned signs = __shfl_sync(kWholeWarp, drawn, quad / 8, group.size) >> (quad % 8 * 4);
    CGX_UNROLL
    for (int i = 0; i < 4; ++i) {
      float& value = values[4 * own + i];
      value = __uint_as_float(__float_as_uint(value) ^ ((signs << (31 - i)) & 0x80000000));
    }
  }
}

}  // namespace cgx::codec::cuda
