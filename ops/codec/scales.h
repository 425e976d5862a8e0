#pragma once

// A codec gives all values of a block the same noise. Adam divides each value by its own usual size, so where
// a small or zero value shares a block with large ones, the noise becomes a full-size update. A matrix is
// therefore divided by a scale for each row and one for each column before it is packed, and multiplied by
// them afterwards. Each value's noise then follows its row and its column, and a scale of zero leaves none.
//
// One pass over the matrix finds the scales:
//   - A row's is the mean magnitude of its values.
//   - A column's is the mean of its magnitudes, each relative to its row's scale. A column that few rows use
//     would get too small a scale from that, and its values would drown their blocks. So the scale is at
//     least half the column's norm, relative to the norm of the rows' scales.
// Ranks take the largest of their scales, which does not depend on the order in which they meet.
//
// The CPU's and the GPU's kernels both follow the arithmetic here, and give the same bits.

#include "ops/codec/format.h"

namespace cgx::codec {

// Row by row.
struct Matrix {
  std::byte* values = nullptr;
  Scales scales;
};

enum class Direction : std::uint8_t { kDivide, kMultiply };

namespace scales {

// A scale is one byte. 0 stands for zero, and any other for 2^((code - kOne) / 2).
inline constexpr unsigned kOne = 160;
inline constexpr unsigned kTop = 255;
inline constexpr unsigned kExponentOffset = 127 - kOne / 2;
inline constexpr unsigned kRootOfTwo = 0x3504f3;  // its mantissa

// A row's magnitudes are dealt in turn to this many partial sums. Then the upper half of those is added to
// the lower half until one is left.
inline constexpr int kRowSums = 32;

// A column is summed from top to bottom at three levels, so that a GPU can share out the lower two: the rows
// of each band, the bands of each stack, and the stacks.
inline constexpr int kBandRows = 128;
inline constexpr int kStackBands = 16;

// A column's sum is divided by this, and not by the number of rows. Scaled values then lie below 363 in a
// matrix of any height, which is well within float16's range.
inline constexpr float kHeadroom = 256;

// A non-finite value is left out, so that it spoils its own block and no more.
CGX_PORTABLE float magnitude(float value) {
  return is_finite(value) ? fabsf(value) : 0;
}

// Of `sum / count`, rounded down, but never to zero.
CGX_PORTABLE std::uint8_t code_of(float sum, float count) {
  if (sum == 0) return 0;
  const auto bits = std::bit_cast<std::uint32_t>(sum / count);
  const unsigned halves = 2 * (bits >> 23) + ((bits & 0x7fffff) >= kRootOfTwo ? 1 : 0);
  if (halves <= 2 * kExponentOffset) return 1;
  return static_cast<std::uint8_t>(halves - 2 * kExponentOffset < kTop ? halves - 2 * kExponentOffset : kTop);
}

// The scale or its reciprocal. What is divided by a scale of zero is zero or not finite, and stays so.
CGX_PORTABLE float factor(unsigned code, Direction direction) {
  if (direction == Direction::kDivide) code = 2 * kOne - code;
  return code == 0 ? 0 : std::bit_cast<float>((code / 2 + kExponentOffset) << 23 | code % 2 * kRootOfTwo);
}

// Noise must not make a finite value infinite. A NaN passes.
CGX_PORTABLE float rescaled(float value, float row, float column, Direction direction, Dtype dtype) {
  if (direction == Direction::kDivide) return value * row * column;
  return smaller(largest_finite(dtype), larger(-largest_finite(dtype), value * column * row));
}

struct ColumnSums {
  float relative = 0;
  float squares = 0;

  CGX_PORTABLE void add(float size, float row_reciprocal) {
    relative += size * row_reciprocal;
    squares += size * size;
  }
  CGX_PORTABLE void add(const ColumnSums& band) {
    relative += band.relative;
    squares += band.squares;
  }
};

// `rows` has the sums of a column that holds the rows' scales, so its `relative` counts the rows in use. The
// squares count only where they have neither overflowed nor vanished.
CGX_PORTABLE std::uint8_t code_of(const ColumnSums& column, const ColumnSums& rows) {
  const float least = 0.5F * sqrtf(column.squares / rows.squares) * rows.relative;
  return code_of(larger(column.relative, magnitude(least)), kHeadroom);
}

constexpr std::int64_t band_count(const Scales& scales) {
  return divide_up(scales.rows, kBandRows);
}

// How many sums a GPU keeps while it measures: one for each band of each column, and of the rows' scales.
constexpr std::int64_t band_sum_count(const Scales& scales) {
  return band_count(scales) * (scales.columns + 1);
}

}  // namespace scales

struct Kernels;

// Writes the matrix's scales.
void measure_scales(const Kernels& kernels, const Matrix& matrix, Dtype dtype);

// Copies `count` of a matrix's values, from number `first` on, and divides or multiplies them on the way.
// `from` and `to` point at the first of them, and may be the same.
void rescale(const Kernels& kernels, const Scales& scales, std::int64_t first, std::int64_t count,
             Direction direction, Dtype dtype, const std::byte* from, std::byte* to);

}  // namespace cgx::codec
