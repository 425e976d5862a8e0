#pragma once

// The preconditioner's arithmetic (strategy/preconditioner.h says what it is for). The host's loop and the
// CUDA kernel both follow it, as replicas would drift apart if one rank rounded otherwise than the rest.

#include "ops/codec/format.h"

namespace cgx::codec {

// Divides each value in place by sqrt(1 + its moment / (kMomentFloor * the mean moment of its block)), or
// multiplies it by that. The arithmetic is in float32.
struct Scaling {
  std::byte* values;
  Dtype dtype;
  const std::byte* moments;
  Dtype moment_dtype;
  std::int64_t numel;
  int block_size;  // at most hadamard::kMaxSize
  bool divides;
};

// It limits how much noise a value that is suddenly large can spread over its block.
inline constexpr float kMomentFloor = 0.01F;

// A block's moments are summed in one order. They are dealt in whole rounds to this many partial sums. Those
// left over start the total, and the partial sums are added to it, first to last.
inline constexpr int kMomentSums = 16;

// Returns 0 for a block that is left as it is: one whose mean is not finite, or near the subnormals.
CGX_PORTABLE float gain_for(float moment_total, int count) {
  const float mean = moment_total / static_cast<float>(count);
  return is_finite(mean) && mean >= 1e-30F ? 1 / (kMomentFloor * mean) : 0;
}

CGX_PORTABLE float scaled(float value, float moment, float gain, bool divides) {
  const float scale = sqrtf(1 + gain * moment);
  return divides ? value / scale : value * scale;
}

}  // namespace cgx::codec
