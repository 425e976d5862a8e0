// A sketch keeps a tensor's squared norm, whatever pattern its values have.

#include "ops/codec/sketch.h"

#include <gtest/gtest.h>

#include <array>
#include <functional>
#include <map>
#include <numeric>
#include <string>
#include <vector>

namespace cgx::codec::testing {
namespace {

double squared_norm(std::span<const float> values) {
  return std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
}

TEST(Sketch, KeepsTheNormOfEveryPattern) {
  const std::map<std::string, std::function<float(int row, int column)>> patterns = {
      {"constant", [](int /*row*/, int /*column*/) { return 2; }},
      {"equal rows", [](int /*row*/, int column) { return mix(1, column) % 19 - 9.0; }},
      {"equal columns", [](int row, int /*column*/) { return mix(2, row) % 19 - 9.0; }},
      {"one row", [](int row, int /*column*/) { return row == 3; }},
      {"one column", [](int /*row*/, int column) { return column == 5; }},
      {"diagonal", [](int row, int column) { return row == column; }},
      {"chessboard", [](int row, int column) { return (row + column) % 2 * 2 - 1; }}};
  for (const auto& [name, pattern] : patterns) {
    for (const int columns : {8, 64, 509, 512, 768, 1024}) {
      for (const int rows : {8, 64, 300}) {
        std::vector<float> values(static_cast<std::size_t>(rows) * columns);
        for (int i = 0; i < rows * columns; ++i) values[i] = pattern(i / columns, i % columns);
        std::array<float, sketch::kWidth> sums{};
        write_sketches(std::array{Series{std::as_bytes(std::span(values)).data(), std::ssize(values)}}, 0,
                       sums.data());
        EXPECT_NEAR(squared_norm(sums) / squared_norm(values), 1, 0.3)
            << name << ", " << rows << " by " << columns;
      }
    }
  }
}

}  // namespace
}  // namespace cgx::codec::testing
