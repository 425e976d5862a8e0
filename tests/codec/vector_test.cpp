// Each vector path that this processor has, against the scalar reference.

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "ops/codec/kernels.h"
#include "tests/codec/cases.h"

namespace cgx::codec::testing {
namespace {

class VectorPath : public ::testing::TestWithParam<const Kernels*> {
 protected:
  static void expect_agreement(const std::vector<Case>& cases) {
    const auto candidate = [](const auto&... arguments) { combine_with(*GetParam(), arguments...); };
    for (const Case& test : cases) ASSERT_EQ(compare_with_reference(test, candidate), "");
  }
};

TEST_P(VectorPath, AgreesAtEveryWidthAndDtype) {
  expect_agreement(every_width_and_dtype());
}

TEST_P(VectorPath, AgreesAtEveryBlockSize) {
  expect_agreement(every_block_size());
}

TEST_P(VectorPath, AgreesOnRandomMixtures) {
  expect_agreement(random_cases(2000));
}

TEST_P(VectorPath, AgreesOnScales) {
  EXPECT_EQ(compare_scales_with_reference(*GetParam()), "");
  expect_agreement(every_use_of_scales());
}

TEST_P(VectorPath, AddsToASketchLikeTheReference) {
  constexpr int kCount = 61;
  std::vector<std::uint32_t> signs(kCount);
  std::vector<float> values(kCount);
  for (int i = 0; i < kCount; ++i) values[i] = static_cast<float>((signs[i] = mix(0, i)) % 999) / 7;
  for (const Dtype dtype : {Dtype::kFloat32, Dtype::kFloat16, Dtype::kBFloat16}) {
    std::vector<std::byte> from(kCount * size_of(dtype));
    kScalarKernels.write(values.data(), kCount, dtype, from.data());
    const auto sums_by = [&](const Kernels& kernels) {
      std::vector<float> sums(kCount);
      for (int fold = 0; fold < 32; ++fold)
        kernels.add_signed(from.data(), dtype, kCount - fold, signs.data(), fold, sums.data());
      return sums;
    };
    EXPECT_EQ(sums_by(*GetParam()), sums_by(kScalarKernels));
  }
}

TEST_P(VectorPath, ConvertsEveryHalfAndEveryTieLikeTheReference) {
  constexpr int kCount = 1 << 16;
  std::vector<std::uint16_t> halves(kCount);
  std::iota(halves.begin(), halves.end(), 0);
  for (const Dtype dtype : {Dtype::kFloat16, Dtype::kBFloat16}) {
    std::vector<float> expected(kCount);
    std::vector<float> actual(kCount);
    const std::byte* from = std::as_bytes(std::span(halves)).data();
    kScalarKernels.read(from, dtype, kCount, {expected.data(), 1, false});
    GetParam()->read(from, dtype, kCount, {actual.data(), 1, false});

    std::vector<float> near_ties;
    for (int i = 0; i + 1 < kCount; ++i) {
      ASSERT_TRUE(std::isnan(expected[i]) ? std::isnan(actual[i]) : expected[i] == actual[i]) << i;
      const float tie = expected[i] / 2 + expected[i + 1] / 2;
      if (!std::isnan(tie))
        near_ties.insert(near_ties.end(), {std::nextafter(tie, 0.0F), tie, std::nextafter(tie, 2 * tie)});
    }
    near_ties.insert(near_ties.begin(), {65519.99F, 65520, FLT_MAX});
    const auto rounded_by = [&](const Kernels& kernels) {
      std::vector<std::byte> bytes(2 * near_ties.size());
      kernels.write(near_ties.data(), static_cast<int>(near_ties.size()), dtype, bytes.data());
      return bytes;
    };
    EXPECT_TRUE(rounded_by(*GetParam()) == rounded_by(kScalarKernels));
  }
}

GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(VectorPath);
INSTANTIATE_TEST_SUITE_P(Supported, VectorPath,
                         ::testing::ValuesIn(supported_kernels().begin(), supported_kernels().end() - 1),
                         [](const auto& test) { return std::string(test.param->name); });

}  // namespace
}  // namespace cgx::codec::testing
