#pragma once

// The kernels that measure the scales of rows and columns, which follow ops/codec/scales.h. The first two
// read the matrix once each.

#include "ops/codec/cuda/batch.cuh"
#include "ops/codec/cuda/run.cuh"
#include "ops/codec/scales.h"

namespace cgx::codec::cuda {

struct MeasuredMatrix {
  Matrix matrix;
  scales::ColumnSums* band_sums;
};
using MatrixBatch = Batch<MeasuredMatrix, 64>;

// Whether every row starts where a run can be loaded at once.
template <typename Loaded>
CGX_DEVICE bool has_aligned_rows(const Matrix& matrix) {
  return Loaded::is_aligned(matrix.values) && matrix.scales.columns % Loaded::kLength == 0;
}

// A few neighbouring threads take a row. Each keeps the partial sums of one run.
template <Dtype Type>
struct MeasureRows {
  using Loaded = Run<Type>;
  static constexpr int kGroupSize = scales::kRowSums / Loaded::kLength;

  static std::int64_t threads_for(const MeasuredMatrix& item) { return item.matrix.scales.rows * kGroupSize; }

  CGX_DEVICE static void run(const MeasuredMatrix& item, std::int64_t thread) {
    const auto [codes, rows, columns] = item.matrix.scales;
    const std::int64_t row = thread / kGroupSize;
    const auto lane = static_cast<int>(thread % kGroupSize);
    float sums[Loaded::kLength] = {};
    if (row < rows) add_runs(item.matrix, row, lane * Loaded::kLength, sums);

    for (int stride = kGroupSize / 2; stride > 0; stride /= 2) {
      CGX_UNROLL
      for (int i = 0; i < Loaded::kLength; ++i) sums[i] += __shfl_xor_sync(kWholeWarp, sums[i], stride);
    }
    CGX_UNROLL
    for (int half = Loaded::kLength / 2; half > 0; half /= 2) {
      CGX_UNROLL
      for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
    }
    if (row < rows && lane == 0) codes[row] = scales::code_of(sums[0], static_cast<float>(columns));
  }

  CGX_DEVICE static void add_runs(const Matrix& matrix, std::int64_t row, int column,
                                  float (&sums)[Loaded::kLength]) {
    constexpr int kStride = scales::kRowSums * Loaded::kValueBytes;
    const bool is_aligned = has_aligned_rows<Loaded>(matrix);
    const std::byte* from = matrix.values + (row * matrix.scales.columns + column) * Loaded::kValueBytes;
    CGX_KEEP_LOOP
    for (std::int64_t left = matrix.scales.columns - column; left > 0;
         left -= kRunsAhead * scales::kRowSums) {
      Loaded runs[kRunsAhead] = {};
      if (is_aligned) {
        CGX_UNROLL
        for (int ahead = 0; ahead < kRunsAhead; ++ahead) {
          if (left > ahead * scales::kRowSums) runs[ahead].load(from + ahead * kStride);
        }
      } else {
        CGX_UNROLL
        for (int ahead = 0; ahead < kRunsAhead; ++ahead)
          runs[ahead].load_singly(from + ahead * kStride, left - ahead * scales::kRowSums);
      }
      CGX_UNROLL
      for (int ahead = 0; ahead < kRunsAhead; ++ahead) {
        CGX_UNROLL
        for (int i = 0; i < Loaded::kLength; ++i) sums[i] += scales::magnitude(runs[ahead][i]);
      }
      from += kRunsAhead * kStride;
    }
  }
};

// A thread takes one band of a run of columns. One more for each band sums the rows' scales, as the column
// after the last.
template <Dtype Type>
struct SumBands {
  using Loaded = Run<Type>;
  // The order of a band's sum leaves few threads, so each must keep more accesses in flight.
  static constexpr int kRowsAhead = 2 * kRunsAhead;

  static constexpr std::int64_t runs_in_row(const Scales& shape) {
    return divide_up(shape.columns, Loaded::kLength);
  }

  static std::int64_t threads_for(const MeasuredMatrix& item) {
    return scales::band_count(item.matrix.scales) * (runs_in_row(item.matrix.scales) + 1);
  }

  CGX_DEVICE static void run(const MeasuredMatrix& item, std::int64_t thread) {
    const Scales& shape = item.matrix.scales;
    const std::int64_t runs = runs_in_row(shape);
    const std::int64_t bands = scales::band_count(shape);
    // Those for the rows' scales come last, so that they hold up no warp that reads values.
    const bool reads_values = thread < bands * runs;
    const std::int64_t band = reads_values ? thread / runs : thread - bands * runs;
    if (band >= bands) return;
    const std::int64_t first = band * scales::kBandRows;
    const auto height =
        static_cast<int>(shape.rows - first < scales::kBandRows ? shape.rows - first : scales::kBandRows);
    scales::ColumnSums* const to = item.band_sums + band * (shape.columns + 1);
    if (reads_values)
      return sum_columns(item.matrix, first, height, (thread - band * runs) * Loaded::kLength, to);

    scales::ColumnSums sums;
    for (int row = 0; row < height; ++row) {
      const unsigned code = shape.codes[first + row];
      sums.add(scales::factor(code, Direction::kMultiply), scales::factor(code, Direction::kDivide));
    }
    to[shape.columns] = sums;
  }

  CGX_DEVICE static void sum_columns(const Matrix& matrix, std::int64_t first_row, int height,
                                     std::int64_t column, scales::ColumnSums* to) {
    const std::int64_t left = matrix.scales.columns - column;
    const std::int64_t stride = matrix.scales.columns * Loaded::kValueBytes;
    const bool is_aligned = has_aligned_rows<Loaded>(matrix);
    const std::byte* from = matrix.values + first_row * stride + column * Loaded::kValueBytes;
    const std::uint8_t* codes = matrix.scales.codes + first_row;
    scales::ColumnSums sums[Loaded::kLength];
    CGX_KEEP_LOOP
    for (; height > 0; height -= kRowsAhead, codes += kRowsAhead, from += kRowsAhead * stride) {
      Loaded runs[kRowsAhead] = {};
      if (is_aligned) {
        CGX_UNROLL
        for (int row = 0; row < kRowsAhead; ++row) {
          if (row < height) runs[row].load(from + row * stride);
        }
      } else {
        CGX_UNROLL
        for (int row = 0; row < kRowsAhead; ++row)
          runs[row].load_singly(from + row * stride, row < height ? left : 0);
      }
      CGX_UNROLL
      for (int row = 0; row < kRowsAhead; ++row) {
        const float reciprocal = scales::factor(row < height ? codes[row] : 0, Direction::kDivide);
        CGX_UNROLL
        for (int i = 0; i < Loaded::kLength; ++i) sums[i].add(scales::magnitude(runs[row][i]), reciprocal);
      }
    }
    CGX_UNROLL
    for (int i = 0; i < Loaded::kLength; ++i) {
      if (i < left) to[column + i] = sums[i];
    }
  }
};

// A group of threads takes a column, and each of them a stack of its bands.
struct MeasureColumns {
  static constexpr int group_size_for(const Scales& shape) {
    int size = 1;
    while (size < kWarpSize && size * scales::kStackBands < scales::band_count(shape)) size *= 2;
    return size;
  }

  static std::int64_t threads_for(const MeasuredMatrix& item) {
    return item.matrix.scales.columns * group_size_for(item.matrix.scales);
  }

  CGX_DEVICE static void run(const MeasuredMatrix& item, std::int64_t thread) {
    const Scales& shape = item.matrix.scales;
    const int size = group_size_for(shape);
    const ThreadGroup group = {size, static_cast<int>(thread) & (size - 1)};
    const std::int64_t column = thread >> (__ffs(size) - 1);
    // A group beyond the last column goes along with the shuffles.
    const scales::ColumnSums own = total_of(item, column < shape.columns ? column : shape.columns, group);
    const scales::ColumnSums of_rows = total_of(item, shape.columns, group);
    if (column < shape.columns && group.lane == 0)
      shape.codes[shape.rows + column] = scales::code_of(own, of_rows);
  }

  CGX_DEVICE static scales::ColumnSums total_of(const MeasuredMatrix& item, std::int64_t column,
                                                const ThreadGroup& group) {
    const std::int64_t bands = scales::band_count(item.matrix.scales);
    const std::int64_t stride = item.matrix.scales.columns + 1;
    scales::ColumnSums total;
    for (std::int64_t start = 0; start < bands; start += group.size * scales::kStackBands) {
      const std::int64_t first = start + group.lane * scales::kStackBands;
      scales::ColumnSums stack;
      CGX_UNROLL
      for (int band = 0; band < scales::kStackBands; ++band)
        stack.add(first + band < bands ? item.band_sums[(first + band) * stride + column]
                                       : scales::ColumnSums());
      for (int lane = 0; lane < group.size; ++lane) {
        total.add({__shfl_sync(kWholeWarp, stack.relative, lane, group.size),
                   __shfl_sync(kWholeWarp, stack.squares, lane, group.size)});
      }
    }
    return total;
  }
};

}  // namespace cgx::codec::cuda
