#include "strategy/host_loops.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "ops/codec/kernels.h"

#ifdef __x86_64__
#define CGX_WIDEST_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define CGX_WIDEST_VECTORS
#endif

namespace cgx::strategy {
namespace {

CGX_WIDEST_VECTORS void scale_block(float* values, const float* moments, std::int64_t count, bool divides) {
  std::array<float, codec::kMomentSums> sums{};
  const std::int64_t dealt = count - count % codec::kMomentSums;
  for (std::int64_t i = 0; i < dealt; i += codec::kMomentSums) {
    for (int lane = 0; lane < codec::kMomentSums; ++lane) sums[lane] += moments[i + lane];
  }
  const float rest = std::accumulate(moments + dealt, moments + count, 0.0F);
  const float gain =
      codec::gain_for(std::accumulate(sums.begin(), sums.end(), rest), static_cast<int>(count));
  if (gain == 0) return;
  for (std::int64_t i = 0; i < count; ++i) values[i] = codec::scaled(values[i], moments[i], gain, divides);
}

bool is_used(const float* row, std::int64_t width) {
  if (row[0] != 0) return true;  // a dense gradient is not read any further
  std::uint32_t bits = 0;
  for (std::int64_t i = 0; i < width; ++i) bits |= std::bit_cast<std::uint32_t>(row[i]);
  return (bits << 1) != 0;
}

}  // namespace

void scale_by_moments(const codec::Scaling& job) {
  const codec::IeeeMode ieee_mode;
  const codec::Kernels& kernels = *codec::supported_kernels().front();
  // 16-bit numbers pass through these, and float32 is used where it lies.
  std::array<float, codec::kChunk> wide_values;
  std::array<float, codec::kChunk> wide_moments;
  const bool widens_values = job.dtype != codec::Dtype::kFloat32;
  const bool widens_moments = job.moment_dtype != codec::Dtype::kFloat32;
  for (std::int64_t start = 0; start < job.numel; start += job.block_size) {
    const auto count = static_cast<int>(std::min<std::int64_t>(job.block_size, job.numel - start));
    std::byte* values = job.values + start * size_of(job.dtype);
    const std::byte* moments = job.moments + start * size_of(job.moment_dtype);
    if (widens_values) kernels.read(values, job.dtype, count, {wide_values.data(), 1, false});
    if (widens_moments) kernels.read(moments, job.moment_dtype, count, {wide_moments.data(), 1, false});
    scale_block(widens_values ? wide_values.data() : reinterpret_cast<float*>(values),
                widens_moments ? wide_moments.data() : reinterpret_cast<const float*>(moments), count,
                job.divides);
    if (widens_values) kernels.write(wide_values.data(), count, job.dtype, values);
  }
}

void flag_used_rows(const float* values, std::int64_t rows, std::int64_t width, std::uint8_t* used) {
  for (std::int64_t row = 0; row < rows; ++row) used[row] = is_used(values + row * width, width) ? 1 : 0;
}

void clear_unused_rows(float* values, std::int64_t rows, std::int64_t width, const std::uint8_t* used) {
  for (std::int64_t row = 0; row < rows; ++row) {
    if (used[row] == 0) std::fill_n(values + row * width, width, 0.0F);
  }
}

}  // namespace cgx::strategy
