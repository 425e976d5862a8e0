// The source of the CUDA kernel and of its launch, run on the host, against the scalar reference.

#include <cuda_runtime.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <map>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "ops/codec/cuda/driver.h"
#include "ops/codec/cuda/job.h"
#include "ops/codec/half.h"
#include "ops/codec/kernels.h"
#include "tests/codec/cases.h"

namespace cgx::codec::testing {
namespace {

const cuda::Driver& driver = cuda::cgx_cuda_driver;

// Returns how many launches the calls made.
int expect_agreement(const std::vector<Case>& cases) {
  int launches = 0;
  const auto emulated = [&](std::span<const Piece> pieces, Dtype dtype, std::span<const Source> sources,
                            float divisor, const Destination& destination) {
    CUstream_st& stream = emulation::stream = {};
    bool has_waited = false;
    stream.pending.emplace_back([&] { has_waited = true; });
    // Temporaries, which are gone before the kernel runs.
    driver.combine(std::vector(pieces.begin(), pieces.end()), dtype,
                   std::vector(sources.begin(), sources.end()), divisor, Destination(destination));
    EXPECT_FALSE(has_waited);
    launches += stream.launches;
    cudaStreamSynchronize(&stream);
  };
  for (const Case& test : cases) EXPECT_EQ(compare_with_reference(test, emulated), "");
  return launches;
}

TEST(CudaEmulation, AgreesAtEveryWidthAndDtype) {
  EXPECT_EQ(expect_agreement(every_width_and_dtype()), every_width_and_dtype().size());
}

TEST(CudaEmulation, AgreesAtEveryBlockSize) {
  expect_agreement(every_block_size());
}

TEST(CudaEmulation, AgreesOnRandomMixtures) {
  expect_agreement(random_cases(300));
}

Case with_many(int pieces, int sources) {
  Case test = {Dtype::kFloat16, {}, std::vector(sources, Form::kPacked)};
  test.sources[0] = Form::kTensor;
  for (int i = 0; i < pieces; ++i)
    test.pieces.push_back({i % 50 == 1 ? Settings{Codec::kHadamard, 4, 32} : Settings{}, 1 + i % 41});
  return test;
}

TEST(CudaEmulation, SplitsTheLaunchOnlyForHundredsOfPieces) {
  EXPECT_GE(cuda::pieces_per_launch(100), 320);
  const int most = cuda::pieces_per_launch(3);
  Case full = with_many(most, 3);
  full.pieces.push_back({Settings{}, 0});
  EXPECT_EQ(expect_agreement({full}), 1);
  EXPECT_EQ(expect_agreement({with_many(2 * most + 1, 3)}), 3);
}

TEST(CudaEmulation, TakesHundredsOfSourcesAndNamesItsLimit) {
  EXPECT_EQ(expect_agreement({with_many(2, 744)}), 2);
  EXPECT_THAT([] { expect_agreement({with_many(1, 745)}); },
              ::testing::ThrowsMessage<std::runtime_error>(::testing::ContainsRegex("at most 744.*got 745")));
}

TEST(CudaEmulation, RefusesAnOffsetThatItCannotHold) {
  const Piece piece = {.settings = {}, .numel = 1, .raw_offset = std::int64_t{1} << 40};
  const Source source;
  EXPECT_THROW(driver.combine({&piece, 1}, Dtype::kFloat32, {&source, 1}, 1, {}), std::runtime_error);
}

// Enough for whole warps to move 16 bytes at a time wherever the gaps between pieces allow it.
TEST(CudaEmulation, AgreesOn16BitValuesAtEveryAlignmentAndGroupSize) {
  std::vector<Case> cases;
  for (int size = hadamard::kMinSize; size <= hadamard::kMaxSize; size *= 2) {
    const Dtype dtype = cases.size() % 2 == 0 ? Dtype::kBFloat16 : Dtype::kFloat16;
    // In raw form the pieces lie end to end, so each starts 2 bytes later, modulo 16, than the one before.
    const std::vector<Piece> pieces(8, {{Codec::kMinMax, 4, size}, 1025});
    cases.push_back({dtype, pieces, {Form::kRaw, Form::kPacked}, Form::kRaw});
  }
  expect_agreement(cases);
}

TEST(CudaEmulation, CopiesKeepEveryBit) {
  std::vector<std::uint16_t> from(1 << 16);
  std::iota(from.begin(), from.end(), 0);
  for (const Dtype dtype : {Dtype::kFloat32, Dtype::kFloat16, Dtype::kBFloat16}) {
    std::vector<std::uint16_t> to(from.size());
    const Piece piece = {Settings{}, static_cast<std::int64_t>(2 * from.size() / size_of(dtype))};
    const Source source = {Form::kTensor, std::as_bytes(std::span(from)).data()};
    CUstream_st& stream = emulation::stream = {};
    driver.combine({&piece, 1}, dtype, {&source, 1}, 1,
                   {Form::kPacked, std::as_writable_bytes(std::span(to)).data()});
    cudaStreamSynchronize(&stream);
    EXPECT_TRUE(to == from);
  }
}

TEST(CudaEmulation, AppliesScalesInTheSameLaunch) {
  EXPECT_EQ(expect_agreement(every_use_of_scales()), every_use_of_scales().size());
}

// Leaves its counts in emulation::stream.
void measure_on_emulation(std::span<const Matrix> matrices, Dtype dtype) {
  CUstream_st& stream = emulation::stream = {};
  std::int64_t count = 0;
  for (const Matrix& matrix : matrices) count += scales::band_sum_count(matrix.scales);
  std::vector<scales::ColumnSums> band_sums(count, {NAN, NAN});
  driver.measure_scales(std::vector(matrices.begin(), matrices.end()), dtype, band_sums.data());
  cudaStreamSynchronize(&stream);
  EXPECT_EQ(stream.launches, 3 * divide_up(std::ssize(matrices), 64));
}

TEST(CudaEmulation, AgreesOnScales) {
  EXPECT_EQ(compare_scales_with_reference(measure_on_emulation), "");
}

using Widths = std::map<std::size_t, std::size_t>;

TEST(CudaEmulation, MeasuresScalesInTwoPassesOf16ByteAccesses) {
  for (const Dtype dtype : {Dtype::kFloat32, Dtype::kFloat16, Dtype::kBFloat16}) {
    std::vector<std::byte> values(size_of(dtype) * 130 * 296);
    std::vector<std::uint8_t> codes(130 + 296);
    measure_on_emulation(std::array{Matrix{values.data(), {codes.data(), 130, 296}}}, dtype);
    EXPECT_EQ(emulation::stream.bytes_by_width, (Widths{{16, 2 * values.size()}}));
  }
}

// Returns the sketches and the samples, and leaves the counts in emulation::stream.
std::vector<float> sketch_on_emulation(const std::vector<Series>& all) {
  CUstream_st& stream = emulation::stream = {};
  std::vector<float> results(all.size() * (sketch::kWidth + sketch::kSamples), NAN);
  std::vector<float> scratch(sketch::stretch_sum_count(all), NAN);
  driver.write_sketches(std::vector(all), 7, results.data(), scratch.data());
  driver.write_samples(std::vector(all), 9, results.data() + all.size() * sketch::kWidth);
  cudaStreamSynchronize(&stream);
  return results;
}

TEST(CudaEmulation, AgreesOnSketchesAndSamples) {
  std::vector<std::vector<std::byte>> memory;
  std::vector<Series> all;
  for (const Dtype dtype : {Dtype::kFloat32, Dtype::kFloat16, Dtype::kBFloat16}) {
    for (const int numel : {0, 1, 511, 513, 4096, 20'001, 140'003}) {
      for (const std::size_t gap : {std::size_t{0}, size_of(dtype)}) {
        std::byte* const values = memory.emplace_back(gap + numel * size_of(dtype)).data() + gap;
        for (int i = 0; i < numel; ++i)
          store_value(static_cast<float>(mix(numel, i) % 2001) / 7 - 99, dtype, i, values);
        all.push_back({values, numel, dtype});
      }
    }
  }
  std::vector<float> expected(all.size() * (sketch::kWidth + sketch::kSamples), NAN);
  write_sketches(all, 7, expected.data());
  write_samples(all, 9, expected.data() + all.size() * sketch::kWidth);
  EXPECT_TRUE(sketch_on_emulation(all) == expected);
}

TEST(CudaEmulation, SketchesHundredsOfTensorsInOnePassAndThreeLaunches) {
  const std::vector<float> values(4096);
  std::vector<Series> all(320, {std::as_bytes(std::span(values)).data(), std::ssize(values)});
  sketch_on_emulation(all);
  EXPECT_EQ(emulation::stream.launches, 3);
  EXPECT_EQ(emulation::stream.bytes_by_width, (Widths{{16, all.size() * values.size() * sizeof(float)}}));
  all.push_back(all[0]);
  const std::vector<float> results = sketch_on_emulation(all);
  EXPECT_EQ(emulation::stream.launches, 6);
  EXPECT_EQ(std::ranges::count(results, 0.0F), results.size());
}

TEST(CudaEmulation, LaunchesAndScratchMemoryDoNotGrowWithTheSizeOfAModel) {
  const std::vector<Series> seven_billion(291, {nullptr, 24'000'000});
  EXPECT_LE(sketch::stretch_sum_count(seven_billion) * sizeof(float), 2 << 20);
  CUstream_st& stream = emulation::stream = {};  // which never runs them
  std::vector<float> sums(seven_billion.size() * sketch::kWidth);
  std::vector<float> scratch(sketch::stretch_sum_count(seven_billion));
  driver.write_sketches(seven_billion, 0, sums.data(), scratch.data());
  EXPECT_EQ(stream.launches, 2);
}

TEST(CudaEmulation, NamesTheFixForAGpuThatTheBuildLeftOut) {
  const Piece piece = {Settings{}, 1};
  const Source source;
  emulation::next_launch_error = cudaErrorNoKernelImageForDevice;
  EXPECT_THAT(
      [&] {
        driver.combine({&piece, 1}, Dtype::kFloat32, {&source, 1}, 1, {});
      },
      ::testing::ThrowsMessage<std::runtime_error>(::testing::HasSubstr("TORCH_CUDA_ARCH_LIST")));
}

TEST(CudaCompanion, NamesTheRebuildCommandWhereItIsMissing) {
  using ::testing::HasSubstr;
  EXPECT_THAT([] { cuda::load_driver(); },
              ::testing::ThrowsMessage<std::runtime_error>(
                  ::testing::AllOf(HasSubstr("built without CUDA"), HasSubstr("CGX_CUDA=ON pip install"))));
}

}  // namespace
}  // namespace cgx::codec::testing
