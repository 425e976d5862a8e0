#include "ops/codec/sketch.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "ops/codec/half.h"
#include "ops/codec/kernels.h"

namespace cgx::codec {
namespace {

using sketch::kWidth;
using SketchSums = std::array<float, kWidth>;

SketchSums sum_stretch(const Series& series, std::uint64_t seed, std::int64_t first, std::int64_t end) {
  const Kernels& kernels = *supported_kernels().front();
  SketchSums sums{};
  std::array<std::uint32_t, kWidth> signs{};
  for (std::int64_t fold = first; fold < end; ++fold) {
    const auto within_sheaf = static_cast<int>(fold % sketch::kSheafFolds);
    for (int i = 0; within_sheaf == 0 && i < kWidth; i += 2) {
      const std::uint64_t word = sketch::sign_word(seed, fold / sketch::kSheafFolds, i / 2);
      std::memcpy(&signs[i], &word, sizeof word);
    }
    const std::byte* const from = series.values + fold * kWidth * size_of(series.dtype);
    const auto count = static_cast<int>(std::min<std::int64_t>(kWidth, series.numel - fold * kWidth));
    // The fold's first values go to the last sums.
    const int turn = sketch::turn_of(fold);
    kernels.add_signed(from, series.dtype, std::min(turn, count), signs.data() + kWidth - turn, within_sheaf,
                       sums.data() + kWidth - turn);
    if (count <= turn) continue;
    kernels.add_signed(from + turn * size_of(series.dtype), series.dtype, count - turn, signs.data(),
                       within_sheaf, sums.data());
  }
  return sums;
}

}  // namespace

void write_sketches(std::span<const Series> all, std::uint64_t seed, float* sums) {
  const IeeeMode ieee_mode;
  const std::int64_t length = sketch::stretch_folds(all);
  for (const Series& series : all) {
    std::fill_n(sums, kWidth, 0.0F);
    const std::int64_t folds = sketch::fold_count(series);
    for (std::int64_t first = 0; first < folds; first += length) {
      const SketchSums stretch = sum_stretch(series, seed, first, std::min(first + length, folds));
      for (int i = 0; i < kWidth; ++i) sums[i] += stretch[i];
    }
    sums += kWidth;
  }
}

void write_samples(std::span<const Series> all, std::uint64_t shift, float* samples) {
  for (const auto& [values, numel, dtype] : all) {
    for (int i = 0; i < sketch::kSamples; ++i)
      *samples++ = numel > 0 ? load_value(values, dtype, sketch::place_of(i, shift, numel)) : 0;
  }
}

}  // namespace cgx::codec
