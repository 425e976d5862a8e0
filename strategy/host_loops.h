#pragma once

// Passes over float32 gradients in host memory. Torch's operators would take several for each of these.

#include <cstdint>
#include <span>

namespace cgx::strategy {

// A value's scale is sqrt(1 + moment / (kMomentFloor * the mean moment of its block)). The floor limits how
// much noise a value that is suddenly large can spread over its block.
inline constexpr float kMomentFloor = 0.01F;

// A block whose mean moment is not finite or is below this, near the denormals, is left as it is.
inline constexpr float kSmallestMeanMoment = 1e-30F;

enum class Scaling : std::uint8_t { kDivide, kMultiply };

void scale_by_moments(std::span<float> values, const float* moments, std::int64_t block_size,
                      Scaling scaling);

// Sets each row's flag to whether it holds anything but zeros.
void flag_used_rows(const float* values, std::int64_t width, std::span<std::uint8_t> used);

void clear_unused_rows(float* values, std::int64_t width, std::span<const std::uint8_t> used);

}  // namespace cgx::strategy
