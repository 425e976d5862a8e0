// The source of the CUDA kernel and of its launch, run on the host, against the scalar reference.

#include <cuda_runtime.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>
#include <stdexcept>

#include "ops/codec/cuda/combine.h"
#include "ops/codec/cuda/driver.h"
#include "tests/codec/cases.h"

namespace cgx::codec::testing {
namespace {

// Returns how many allocations the calls made.
int expect_agreement(const std::vector<Case>& cases) {
  int allocations = 0;
  const auto emulated = [&](std::span<const Piece> pieces, Dtype dtype, std::span<const Source> sources,
                            float divisor, const Destination& destination) {
    CUstream_st stream;
    bool has_waited = false;
    stream.pending.emplace_back([&] { has_waited = true; });
    // Temporaries, which are gone before the kernel runs.
    cuda::combine(std::vector(pieces.begin(), pieces.end()), dtype,
                  std::vector(sources.begin(), sources.end()), divisor, Destination(destination), &stream);
    EXPECT_FALSE(has_waited);
    EXPECT_LE(stream.launches, 1);
    allocations += stream.allocations;
    cudaStreamSynchronize(&stream);
  };
  for (const Case& test : cases) EXPECT_EQ(compare_with_reference(test, emulated), "");
  return allocations;
}

TEST(CudaEmulation, AgreesAtEveryWidthAndDtype) {
  EXPECT_EQ(expect_agreement(every_width_and_dtype()), 0);
}

TEST(CudaEmulation, AgreesAtEveryBlockSize) {
  expect_agreement(every_block_size());
}

TEST(CudaEmulation, AgreesOnRandomMixtures) {
  expect_agreement(random_cases(300));
}

TEST(CudaEmulation, TakesAnyNumberOfPiecesAndSourcesInOneLaunch) {
  Case many_pieces = {Dtype::kFloat16, {}, {Form::kTensor, Form::kPacked}};
  for (int i = 0; i < 1000; ++i)
    many_pieces.pieces.push_back({i % 50 == 0 ? Settings{Codec::kHadamard, 4, 32} : Settings{}, i % 41});
  const Case many_sources = {
      Dtype::kFloat32, {{{Codec::kMinMax, 4, 64}, 1000}}, std::vector(65, Form::kPacked)};
  EXPECT_EQ(expect_agreement({many_pieces, many_sources}), 2);
}

TEST(CudaEmulation, CopiesKeepEveryBit) {
  std::vector<std::uint16_t> from(1 << 16);
  std::iota(from.begin(), from.end(), 0);
  for (const Dtype dtype : {Dtype::kFloat32, Dtype::kFloat16, Dtype::kBFloat16}) {
    std::vector<std::uint16_t> to(from.size());
    const Piece piece = {Settings{}, static_cast<std::int64_t>(2 * from.size() / size_of(dtype))};
    const Source source = {Form::kTensor, std::as_bytes(std::span(from)).data()};
    CUstream_st stream;
    cuda::combine({&piece, 1}, dtype, {&source, 1}, 1,
                  {Form::kPacked, std::as_writable_bytes(std::span(to)).data()}, &stream);
    cudaStreamSynchronize(&stream);
    EXPECT_TRUE(to == from);
  }
}

TEST(CudaEmulation, NamesTheFixForAGpuThatTheBuildLeftOut) {
  const Piece piece = {Settings{}, 1};
  const Source source;
  CUstream_st stream;
  emulation::next_launch_error = cudaErrorNoKernelImageForDevice;
  EXPECT_THAT(
      [&] {
        cuda::combine({&piece, 1}, Dtype::kFloat32, {&source, 1}, 1, {}, &stream);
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
