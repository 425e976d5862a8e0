#pragma once

// The kernels for the scales of rows and columns, which follow ops/codec/scales.h. One launch serves many
// matrices, and each takes whole blocks of threads.

#include "ops/codec/cuda/group.cuh"
#include "ops/codec/half.h"
#include "ops/codec/scales.h"

namespace cgx::codec::cuda {

static_assert(scales::kRowSums == kWarpSize);

// The rows in which a thread rescales its column.
inline constexpr int kStripRows = 8;

// The argument of one launch.
struct MatrixJob {
  static constexpr int kRoom = 64;

  struct Entry {
    Matrix matrix;
    scales::ColumnSums* band_sums;
    unsigned first_block;
  };

  Dtype dtype;
  Direction direction;
  int count;
  Entry entries[kRoom];

  // The matrix that this thread works on.
  CGX_DEVICE const Entry& entry() const {
    int index = 0;
    while (index + 1 < count && entries[index + 1].first_block <= blockIdx.x) ++index;
    return entries[index];
  }
};

// This thread's number among those of its matrix.
CGX_DEVICE std::int64_t thread_in(const MatrixJob::Entry& entry) {
  return std::int64_t{blockIdx.x - entry.first_block} * kLaunchBlockSize + threadIdx.x;
}

// A warp takes a row.
CGX_DEVICE void measure_row(const MatrixJob& job) {
  const MatrixJob::Entry& entry = job.entry();
  const auto [codes, rows, columns] = entry.matrix.scales;
  const std::int64_t row = thread_in(entry) / kWarpSize;
  const auto lane = static_cast<int>(threadIdx.x % kWarpSize);
  if (row >= rows) return;
  float sum = 0;
  for (std::int64_t column = lane; column < columns; column += kWarpSize) {
    sum += scales::magnitude(load_value(entry.matrix.values, job.dtype, row * columns + column));
  }
  for (int half = kWarpSize / 2; half > 0; half /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, half);
  if (lane == 0) codes[row] = scales::code_of(sum, static_cast<float>(columns));
}

// A thread takes one band of a column. The column after the last holds the rows' scales.
CGX_DEVICE void sum_band(const MatrixJob& job) {
  const MatrixJob::Entry& entry = job.entry();
  const auto [codes, rows, columns] = entry.matrix.scales;
  const std::int64_t thread = thread_in(entry);
  const std::int64_t first = thread / (columns + 1) * scales::kBandRows;
  const std::int64_t column = thread % (columns + 1);
  if (first >= rows) return;
  const std::int64_t end = rows - first < scales::kBandRows ? rows : first + scales::kBandRows;
  scales::ColumnSums sums;
  for (std::int64_t row = first; row < end; ++row) {
    const float value = column < columns ? load_value(entry.matrix.values, job.dtype, row * columns + column)
                                         : scales::factor(codes[row], Direction::kMultiply);
    sums.add(scales::magnitude(value), scales::factor(codes[row], Direction::kDivide));
  }
  entry.band_sums[thread] = sums;
}

// A thread takes a column.
CGX_DEVICE void measure_column(const MatrixJob& job) {
  const MatrixJob::Entry& entry = job.entry();
  const auto [codes, rows, columns] = entry.matrix.scales;
  const std::int64_t column = thread_in(entry);
  if (column >= columns) return;
  scales::ColumnSums total;
  scales::ColumnSums total_of_rows;
  for (std::int64_t band = 0; band * scales::kBandRows < rows; ++band) {
    total.add(entry.band_sums[band * (columns + 1) + column]);
    total_of_rows.add(entry.band_sums[band * (columns + 1) + columns]);
  }
  codes[rows + column] = scales::code_of(total, total_of_rows);
}

// A thread takes kStripRows values of a column. It reads them all before it writes any, so that the reads
// overlap.
CGX_DEVICE void rescale_strip(const MatrixJob& job) {
  const MatrixJob::Entry& entry = job.entry();
  const auto [codes, rows, columns] = entry.matrix.scales;
  const std::int64_t first = thread_in(entry) / columns * kStripRows;
  const std::int64_t column = thread_in(entry) % columns;
  const float column_factor = scales::factor(codes[rows + column], job.direction);
  float values[kStripRows] = {};
  CGX_UNROLL
  for (int i = 0; i < kStripRows; ++i) {
    if (first + i >= rows) continue;
    values[i] = scales::rescaled(load_value(entry.matrix.values, job.dtype, (first + i) * columns + column),
                                 scales::factor(codes[first + i], job.direction), column_factor,
                                 job.direction, job.dtype);
  }
  CGX_UNROLL
  for (int i = 0; i < kStripRows; ++i) {
    if (first + i < rows)
      store_value(values[i], job.dtype, (first + i) * columns + column, entry.matrix.values);
  }
}

}  // namespace cgx::codec::cuda
