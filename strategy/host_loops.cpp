#include "strategy/host_loops.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#ifdef __x86_64__
#define CGX_WIDEST_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define CGX_WIDEST_VECTORS
#endif

namespace cgx::strategy {
namespace {

// Sums in one order, whatever the width of the vectors.
inline float mean_of(const float* values, std::int64_t count) {
  constexpr std::int64_t kLanes = 16;
  std::array<float, kLanes> sums{};
  const std::int64_t whole = count - count % kLanes;
  for (std::int64_t i = 0; i < whole; i += kLanes) {
    for (std::int64_t lane = 0; lane < kLanes; ++lane) sums[lane] += values[i + lane];
  }
  const float rest = std::accumulate(values + whole, values + count, 0.0F);
  return std::accumulate(sums.begin(), sums.end(), rest) / static_cast<float>(count);
}

CGX_WIDEST_VECTORS void scale_block(float* values, const float* moments, std::int64_t count,
                                    Scaling scaling) {
  const float mean = mean_of(moments, count);
  if (!std::isfinite(mean) || mean < kSmallestMeanMoment) return;
  const float gain = 1 / (kMomentFloor * mean);
  if (scaling == Scaling::kDivide) {
    for (std::int64_t i = 0; i < count; ++i) values[i] /= std::sqrt(1 + gain * moments[i]);
  } else {
    for (std::int64_t i = 0; i < count; ++i) values[i] *= std::sqrt(1 + gain * moments[i]);
  }
}

bool is_used(const float* row, std::int64_t width) {
  if (row[0] != 0) return true;  // a dense gradient is not read any further
  std::uint32_t bits = 0;
  for (std::int64_t i = 0; i < width; ++i) bits |= std::bit_cast<std::uint32_t>(row[i]);
  return (bits << 1) != 0;
}

}  // namespace

void scale_by_moments(std::span<float> values, const float* moments, std::int64_t block_size,
                      Scaling scaling) {
  for (std::int64_t start = 0; start < std::ssize(values); start += block_size) {
    scale_block(&values[start], moments + start, std::min(block_size, std::ssize(values) - start), scaling);
  }
}

void flag_used_rows(const float* values, std::int64_t width, std::span<std::uint8_t> used) {
  for (std::int64_t row = 0; row < std::ssize(used); ++row)
    used[row] = is_used(values + row * width, width) ? 1 : 0;
}

void clear_unused_rows(float* values, std::int64_t width, std::span<const std::uint8_t> used) {
  for (std::int64_t row = 0; row < std::ssize(used); ++row) {
    if (used[row] == 0) std::fill_n(values + row * width, width, 0.0F);
  }
}

}  // namespace cgx::strategy
