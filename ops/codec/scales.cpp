// Takes a matrix row by row through the kernels' steps.

#include "ops/codec/scales.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "ops/codec/kernels.h"

namespace cgx::codec {

void measure_scales(const Kernels& kernels, const Matrix& matrix, Dtype dtype) {
  const IeeeMode ieee_mode;
  const auto& [codes, rows, columns] = matrix.scales;
  // In both, the column after the last holds the rows' scales.
  std::vector<scales::ColumnSums> totals(columns + 1);
  std::vector<scales::ColumnSums> stack(columns + 1);
  std::vector<float> relative(columns);
  std::vector<float> squares(columns);

  const std::int64_t bands = scales::band_count(matrix.scales);
  for (std::int64_t band = 0; band < bands; ++band) {
    scales::ColumnSums of_rows;
    for (std::int64_t row = band * scales::kBandRows; row < std::min((band + 1) * scales::kBandRows, rows);
         ++row) {
      const std::byte* values = matrix.values + row * columns * size_of(dtype);
      codes[row] = scales::code_of(kernels.sum_row(values, dtype, columns), static_cast<float>(columns));
      if (codes[row] == 0) continue;
      // The row is in the cache by now.
      const float reciprocal = scales::factor(codes[row], Direction::kDivide);
      kernels.add_row(values, dtype, columns, reciprocal, relative.data(), squares.data());
      of_rows.add(scales::factor(codes[row], Direction::kMultiply), reciprocal);
    }
    stack[columns].add(of_rows);
    for (std::int64_t column = 0; column < columns; ++column) {
      stack[column].add({relative[column], squares[column]});
      relative[column] = squares[column] = 0;
    }
    if ((band + 1) % scales::kStackBands != 0 && band + 1 < bands) continue;
    for (std::int64_t column = 0; column <= columns; ++column)
      totals[column].add(std::exchange(stack[column], {}));
  }
  for (std::int64_t column = 0; column < columns; ++column) {
    codes[rows + column] = scales::code_of(totals[column], totals[columns]);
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
