#pragma once

// Applies the scales of rows and columns to the values that a group of threads holds.

#include "ops/codec/cuda/group.cuh"
#include "ops/codec/scales.h"

namespace cgx::codec::cuda {

// A value's row and column. One division finds a thread's first, and the others are reached by steps.
struct Cell {
  unsigned row;
  unsigned column;

  // `step` has fewer columns than the matrix.
  CGX_DEVICE void advance(const Cell& step, unsigned columns) {
    const bool wraps = column + step.column >= columns;
    row += step.row + (wraps ? 1 : 0);
    column += step.column - (wraps ? columns : 0);
  }
};

// `first` is the number, within the matrix, of the first of the group's `count` values.
template <Direction Way>
CGX_DEVICE void rescale(Values& values, const Scales& matrix, std::int64_t first, int count,
                        const ThreadGroup& group, Dtype dtype) {
  const auto columns = static_cast<unsigned>(matrix.columns);
  const std::uint8_t* const column_codes = matrix.codes + matrix.rows;
  const auto own_first = static_cast<std::uint64_t>(first) + 4 * group.quad(0);
  const auto own_row = static_cast<unsigned>(own_first / columns);
  Cell quad = {own_row, static_cast<unsigned>(own_first) - own_row * columns};
  const Cell step = {4 * group.size / columns, 4 * group.size % columns};

  // Nearly always each quad lies within one row.
  if ((columns | quad.column) % 4 == 0 && count == group.size * kThreadValues) {
    CGX_UNROLL
    for (int own = 0; own < kThreadValues; own += 4) {
      const float row = scales::factor(matrix.codes[quad.row], Way);
      const std::uint8_t* const codes = column_codes + quad.column;
      CGX_UNROLL
      for (int i = 0; i < 4; ++i)
        values[own + i] = scales::rescaled(values[own + i], row, scales::factor(codes[i], Way), Way, dtype);
      quad.advance(step, columns);
    }
    return;
  }
  CGX_UNROLL
  for (int own = 0; own < kThreadValues; own += 4) {
    Cell cell = quad;
    CGX_UNROLL
    for (int i = own; i < own + 4; ++i) {
      if (group.holds(i, count)) {
        values[i] = scales::rescaled(values[i], scales::factor(matrix.codes[cell.row], Way),
                                     scales::factor(column_codes[cell.column], Way), Way, dtype);
      }
      cell.advance({0, 1}, columns);
    }
    quad.advance(step, columns);
  }
}

}  // namespace cgx::codec::cuda
