// Takes a matrix row by row through the kernels' steps.

#include "ops/codec/scales.h"

#include <algorithm>
#include <vector>

#include "ops/codec/kernels.h"

namespace cgx::codec {

void measure_scales(const Kernels& kernels, const Matrix& matrix, Dtype dtype) {
  const IeeeMode ieee_mode;
  const auto& [codes, rows, columns] = matrix.scales;
  std::vector<scales::ColumnSums> totals(columns);
  scales::ColumnSums total_of_rows;
  std::vector<float> relative(columns);
  std::vector<float> squares(columns);

  for (std::int64_t band = 0; band < rows; band += scales::kBandRows) {
    scales::ColumnSums of_rows;
    for (std::int64_t row = band; row < std::min(band + scales::kBandRows, rows); ++row) {
      const std::byte* values = matrix.values + row * columns * size_of(dtype);
      codes[row] = scales::code_of(kernels.sum_row(values, dtype, columns), static_cast<float>(columns));
      if (codes[row] == 0) continue;
      // The row is in the cache by now.
      const float reciprocal = scales::factor(codes[row], Direction::kDivide);
      kernels.add_row(values, dtype, columns, reciprocal, relative.data(), squares.data());
      of_rows.add(scales::factor(codes[row], Direction::kMultiply), reciprocal);
    }
    total_of_rows.add(of_rows);
    for (std::int64_t column = 0; column < columns; ++column) {
      totals[column].add({relative[column], squares[column]});
      relative[column] = squares[column] = 0;
    }
  }
  for (std::int64_t column = 0; column < columns; ++column) {
    codes[rows + column] = scales::code_of(totals[column], total_of_rows);
  }
}

void rescale(const Kernels& kernels, const Scales& scales, std::int64_t first, std::int64_t count,
             Direction direction, Dtype dtype, const std::byte* from, std::byte* to) {
  std::int64_t row = first / scales.columns;
  std::int64_t column = first % scales.columns;
  for (std::int64_t done = 0; done < count; ++row, column = 0) {
    const RowPart part = {std::min(count - done, scales.columns - column), dtype, direction,
                          scales::factor(scales.codes[row], direction), scales.codes + scales.rows + column};
    kernels.rescale(from + done * size_of(dtype), part, to + done * size_of(dtype));
    done += part.count;
  }
}

}  // namespace cgx::codec
