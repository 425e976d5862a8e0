#pragma once

// The kernels for sketches and samples, which follow ops/codec/sketch.h.

#include "ops/codec/cuda/batch.cuh"
#include "ops/codec/cuda/run.cuh"
#include "ops/codec/half.h"
#include "ops/codec/sketch.h"

namespace cgx::codec::cuda {

struct SketchedSeries {
  Series series;
  std::uint64_t seed;
  float* result;
  float* stretch_sums;
  std::int64_t stretch_folds;

  constexpr std::int64_t stretches() const { return divide_up(sketch::fold_count(series), stretch_folds); }
};
using SeriesBatch = Batch<SketchedSeries, 320>;

// A thread keeps a quad of sums over one stretch.
struct SumStretches {
  static constexpr int kThreads = sketch::kWidth / 4;

  static std::int64_t threads_for(const SketchedSeries& item) { return item.stretches() * kThreads; }

  CGX_DEVICE static void run(const SketchedSeries& item, std::int64_t thread) {
    const std::int64_t first = thread / kThreads * item.stretch_folds;
    const std::int64_t folds = sketch::fold_count(item.series);
    const auto quad = static_cast<int>(thread % kThreads);
    float sums[4] = {};
    CGX_KEEP_LOOP
    for (std::int64_t fold = first; fold < first + item.stretch_folds && fold < folds;
         fold += sketch::kSheafFolds)
      with_dtype(item.series.dtype,
                 [&](auto type) { add_sheaf<Run<decltype(type)::value, 4>>(item, fold, quad, sums); });
    CGX_UNROLL
    for (int i = 0; i < 4; ++i) item.stretch_sums[4 * thread + i] = sums[i];
  }

  template <typename Quad>
  CGX_DEVICE static void add_sheaf(const SketchedSeries& item, std::int64_t first, int quad,
                                   float (&sums)[4]) {
    const std::uint64_t words[2] = {sketch::sign_word(item.seed, first / sketch::kSheafFolds, 2 * quad),
                                    sketch::sign_word(item.seed, first / sketch::kSheafFolds, 2 * quad + 1)};
    const std::byte* const sheaf = item.series.values + first * sketch::kWidth * Quad::kValueBytes;
    const std::int64_t left = item.series.numel - first * sketch::kWidth;
    const auto place_in = [&](int fold) {
      return fold * sketch::kWidth + ((4 * quad + sketch::turn_of(first + fold)) & (sketch::kWidth - 1));
    };
    CGX_KEEP_LOOP
    for (int fold = 0; fold < sketch::kSheafFolds && fold * sketch::kWidth < left; fold += kRunsAhead) {
      Quad runs[kRunsAhead];
      if (Quad::is_aligned(sheaf) && (fold + kRunsAhead) * sketch::kWidth <= left) {
        CGX_UNROLL
        for (int ahead = 0; ahead < kRunsAhead; ++ahead)
          runs[ahead].load(sheaf + place_in(fold + ahead) * Quad::kValueBytes);
      } else {
        CGX_UNROLL
        for (int ahead = 0; ahead < kRunsAhead; ++ahead) {
          const int place = place_in(fold + ahead);
          runs[ahead].load_singly(sheaf + place * Quad::kValueBytes, left - place);
        }
      }
      CGX_UNROLL
      for (int ahead = 0; ahead < kRunsAhead; ++ahead) {
        CGX_UNROLL
        for (int i = 0; i < 4; ++i)
          sums[i] += sketch::with_sign(runs[ahead][i], words[i / 2] >> (i % 2 * 32), fold + ahead);
      }
    }
  }
};

// A thread takes one sum through all the stretches.
struct FinishSketches {
  static std::int64_t threads_for(const SketchedSeries& /*item*/) { return sketch::kWidth; }

  CGX_DEVICE static void run(const SketchedSeries& item, std::int64_t thread) {
    const auto stretches = static_cast<int>(item.stretches());
    float sum = 0;
    for (int stretch = 0; stretch < stretches; ++stretch)
      sum += item.stretch_sums[stretch * sketch::kWidth + thread];
    item.result[thread] = sum;
  }
};

struct SampledSeries {
  Series series;
  std::uint64_t shift;
  float* result;
};
using SampleBatch = Batch<SampledSeries, SeriesBatch::kRoom>;

struct TakeSamples {
  static std::int64_t threads_for(const SampledSeries& /*item*/) { return sketch::kSamples; }

  CGX_DEVICE static void run(const SampledSeries& item, std::int64_t thread) {
    const auto& [values, numel, dtype] = item.series;
    item.result[thread] =
        numel > 0 ? load_value(values, dtype, sketch::place_of(static_cast<int>(thread), item.shift, numel))
                  : 0;
  }
};

// These kernels have no threads to spare, and so do not check.
static_assert(SumStretches::kThreads % kLaunchBlockSize == 0 && sketch::kSamples % kLaunchBlockSize == 0);

}  // namespace cgx::codec::cuda
