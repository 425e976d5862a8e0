// The Driver: its kernels, and the code that launches them. This file also compiles as plain C++ against the
// tests' emulation.

#include "ops/codec/cuda/driver.h"

#include <algorithm>
#include <array>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "ops/codec/cuda/scales.cuh"
#include "ops/codec/cuda/tile.cuh"

namespace cgx::codec::cuda {

cudaStream_t current_stream();  // torch's

namespace {

// Three blocks to a multiprocessor leave each thread 168 registers. With the 128 that four leave, it spills.
__global__ void __launch_bounds__(kLaunchBlockSize, 3) combine_kernel(const __grid_constant__ Job job) {
  const auto tile = static_cast<int>(blockIdx.x * kWarpsPerLaunchBlock + threadIdx.x / kWarpSize);
  if (tile < job.tiles) combine_tile(job, tile);
}

template <void (*Step)(const MatrixJob&)>
__global__ void matrix_kernel(const __grid_constant__ MatrixJob job) {
  Step(job);
}

void check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  std::string message = std::string("lightning-cgx could not ") + action + ": " + cudaGetErrorString(error);
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorUnsupportedPtxVersion) {
    message += ". Rebuild it with this GPU's compute capability in TORCH_CUDA_ARCH_LIST";
  }
  throw std::runtime_error(message);
}

template <typename Argument>
void launch(void (*kernel)(Argument), const Argument& argument, std::int64_t threads) {
  if (threads == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(divide_up(threads, kLaunchBlockSize)));
  config.blockDim = dim3(kLaunchBlockSize);
  config.stream = current_stream();
  check(cudaLaunchKernelEx(&config, kernel, argument), "launch its CUDA kernel");
}

TiledPiece cut_into_tiles(const Piece& piece, bool has_codes, int first_tile) {
  const CodecTraits& codec = traits_of(piece.settings.codec);
  const int size = has_codes ? piece.settings.block_size : kTileValues;
  const auto threads = static_cast<unsigned>(divide_up(std::min(size, kTileValues), kThreadValues));
  const auto group_size = static_cast<int>(std::bit_ceil(threads));
  const std::int64_t rest = piece.numel % size;
  const bool isolates = has_codes && codec.power_of_two && rest > 0;
  const std::int64_t blocks = isolates ? piece.numel / size : divide_up(piece.numel, size);
  const std::int64_t tiles = divide_up(blocks, kWarpSize / group_size) + (isolates ? 1 : 0);
  const std::int64_t numbers =
      piece.numel | piece.first_block | piece.tensor_offset | piece.raw_offset | piece.packed_offset;
  if (numbers >> TiledPiece::kBits != 0 || first_tile + tiles > 1 << 30)
    check(cudaErrorInvalidConfiguration, "take so large a tensor");

  TiledPiece tiled{};
  tiled.key = piece.key;
  tiled.numel = piece.numel;
  tiled.bits = piece.settings.bits;
  tiled.codec = static_cast<int>(piece.settings.codec);
  tiled.header_bytes = codec.header_bytes;
  tiled.tensor_offset = piece.tensor_offset;
  tiled.raw_offset = piece.raw_offset;
  tiled.packed_offset = piece.packed_offset;
  tiled.first_block_low = piece.first_block;
  tiled.first_block_high = piece.first_block >> 24;
  tiled.group_size = group_size;
  tiled.short_group_size = isolates ? code_count(piece.settings.codec, rest) / kThreadValues : 0;
  tiled.block_size = size;
  tiled.end_tile = static_cast<int>(first_tile + tiles);
  return tiled;
}

void combine(std::span<const Piece> pieces, Dtype dtype, std::span<const Source> sources, float divisor,
             const Destination& destination) {
  Job job{};
  job.first_piece = job.end_piece = Job::kRoom - pieces_per_launch(sources.size());
  job.dtype = dtype;
  job.unchanged = sources.size() == 1 && sources[0].weight == 1 && divisor == 1;
  job.divisor = divisor;
  job.reciprocal = has_exact_reciprocal(divisor) ? 1 / divisor : 0;
  job.destination = destination;
  bool any_packed = destination.form == Form::kPacked;
  for (const auto& [form, data, origin, seed, weight] : sources) {
    job.addends[job.source_count++] = {reinterpret_cast<std::uintptr_t>(data) - origin, seed, weight, form};
    any_packed = any_packed || form == Form::kPacked;
  }

  for (const Piece& piece : pieces) {
    if (piece.numel > 0) {
      job.pieces[job.end_piece] = cut_into_tiles(piece, any_packed && !piece.settings.exact(), job.tiles);
      job.tiles = job.pieces[job.end_piece++].end_tile;
    }
    if (job.end_piece < Job::kRoom && &piece != &pieces.back()) continue;
    launch(combine_kernel, job, std::int64_t{job.tiles} * kWarpSize);
    job.end_piece = job.first_piece;
    job.tiles = 0;
  }
}

// `threads_for` says how many threads a matrix of some shape needs.
template <typename Count>
void launch_on_matrices(void (*kernel)(MatrixJob), MatrixJob job, std::span<const Matrix> matrices,
                        scales::ColumnSums* band_sums, Count threads_for) {
  std::int64_t blocks = 0;
  for (const Matrix& matrix : matrices) {
    job.entries[job.count++] = {matrix, band_sums, static_cast<unsigned>(blocks)};
    blocks += divide_up(threads_for(matrix.scales), kLaunchBlockSize);
    if (band_sums != nullptr) band_sums += scales::band_sum_count(matrix.scales);
    if (job.count < MatrixJob::kRoom && &matrix != &matrices.back()) continue;
    launch(kernel, job, std::exchange(blocks, 0) * kLaunchBlockSize);
    job.count = 0;
  }
}

void measure_matrices(std::span<const Matrix> matrices, Dtype dtype, scales::ColumnSums* band_sums) {
  MatrixJob job{};
  job.dtype = dtype;
  launch_on_matrices(matrix_kernel<measure_row>, job, matrices, nullptr,
                     [](const Scales& shape) { return shape.rows * kWarpSize; });
  launch_on_matrices(matrix_kernel<sum_band>, job, matrices, band_sums, scales::band_sum_count);
  launch_on_matrices(matrix_kernel<measure_column>, job, matrices, band_sums,
                     [](const Scales& shape) { return shape.columns; });
}

void rescale_matrices(std::span<const Matrix> matrices, Dtype dtype, Direction direction) {
  MatrixJob job{};
  job.dtype = dtype;
  job.direction = direction;
  launch_on_matrices(matrix_kernel<rescale_strip>, job, matrices, nullptr,
                     [](const Scales& shape) { return divide_up(shape.rows, kStripRows) * shape.columns; });
}

bool is_capturing() {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(current_stream(), &status), "ask about graph capture");
  return status != cudaStreamCaptureStatusNone;
}

void beside_captures(const std::function<void()>& queries) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode), "set its thread's mode of graph capture");
  const std::unique_ptr<cudaStreamCaptureMode, decltype(&cudaThreadExchangeStreamCaptureMode)> restored(
      &mode, cudaThreadExchangeStreamCaptureMode);  // the thread may be the user's
  queries();
}

std::string pci_bus_id(int device) {
  std::array<char, 32> id{};
  check(cudaDeviceGetPCIBusId(id.data(), id.size(), device), "read a GPU's PCI address");
  return id.data();
}

}  // namespace

extern "C" const Driver cgx_cuda_driver = {combine,      measure_matrices, rescale_matrices,
                                           is_capturing, beside_captures,  pci_bus_id};

}  // namespace cgx::codec::cuda
