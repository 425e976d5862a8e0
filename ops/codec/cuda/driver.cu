// The Driver: its kernels, and the code that launches them. This file also compiles as plain C++ against the
// tests' emulation.

#include "ops/codec/cuda/driver.h"

#include <algorithm>
#include <array>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "ops/codec/cuda/scales.cuh"
#include "ops/codec/cuda/sketch.cuh"
#include "ops/codec/cuda/tile.cuh"

namespace cgx::codec::cuda {

cudaStream_t current_stream();  // torch's

namespace {

// Three blocks to a multiprocessor leave each thread 168 registers. With the 128 that four leave, it spills.
__global__ void __launch_bounds__(kLaunchBlockSize, 3) combine_kernel(const __grid_constant__ Job job) {
  const auto tile = static_cast<int>(blockIdx.x * kWarpsPerLaunchBlock + threadIdx.x / kWarpSize);
  if (tile < job.tiles) combine_tile(job, tile);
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
  // A value's place in its matrix follows from its block's number.
  const int size = has_codes || piece.scales.codes != nullptr ? piece.settings.block_size : kTileValues;
  const auto threads = static_cast<unsigned>(divide_up(std::min(size, kTileValues), kThreadValues));
  const auto group_size = static_cast<int>(std::bit_ceil(threads));
  const std::int64_t rest = piece.numel % size;
  const bool isolates = has_codes && codec.power_of_two && rest > 0;
  const std::int64_t blocks = isolates ? piece.numel / size : divide_up(piece.numel, size);
  const std::int64_t tiles = divide_up(blocks, kWarpSize / group_size) + (isolates ? 1 : 0);
  const std::int64_t numbers =
      piece.numel | piece.first_block | piece.tensor_offset | piece.raw_offset | piece.packed_offset;
  if (numbers >> TiledPiece::kBits != 0 || (piece.scales.rows | piece.scales.columns) >> 31 != 0 ||
      first_tile + tiles > 1 << 30)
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
  tiled.scale_codes = piece.scales.codes;
  tiled.rows = static_cast<int>(piece.scales.rows);
  tiled.columns = static_cast<int>(piece.scales.columns);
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

template <typename Step, typename Items, typename Item>
void launch_on(const std::vector<Item>& items) {
  Items batch{};
  std::int64_t blocks = 0;
  for (const Item& item : items) {
    batch.first_blocks[batch.count] = static_cast<unsigned>(blocks);
    batch.items[batch.count++] = item;
    blocks += divide_up(Step::threads_for(item), kLaunchBlockSize);
    if (batch.count < Items::kRoom && &item != &items.back()) continue;
    launch(batch_kernel<Step, Items>, batch, std::exchange(blocks, 0) * kLaunchBlockSize);
    batch.count = 0;
  }
}

void measure_matrices(std::span<const Matrix> matrices, Dtype dtype, scales::ColumnSums* band_sums) {
  std::vector<MeasuredMatrix> items;
  for (const Matrix& matrix : matrices) {
    items.push_back({matrix, band_sums});
    band_sums += scales::band_sum_count(matrix.scales);
  }
  with_dtype(dtype, [&](auto type) {
    launch_on<MeasureRows<decltype(type)::value>, MatrixBatch>(items);
    launch_on<SumBands<decltype(type)::value>, MatrixBatch>(items);
  });
  launch_on<MeasureColumns, MatrixBatch>(items);
}

void sketch_series(std::span<const Series> all, std::uint64_t seed, float* sums, float* stretch_sums) {
  const std::int64_t length = sketch::stretch_folds(all);
  std::vector<SketchedSeries> items;
  for (const Series& series : all) {
    items.push_back({series, seed, sums + items.size() * sketch::kWidth, stretch_sums, length});
    stretch_sums += items.back().stretches() * sketch::kWidth;
  }
  launch_on<SumStretches, SeriesBatch>(items);
  launch_on<FinishSketches, SeriesBatch>(items);
}

void sample_series(std::span<const Series> all, std::uint64_t shift, float* samples) {
  std::vector<SampledSeries> items;
  for (const Series& series : all)
    items.push_back({series, shift, samples + items.size() * sketch::kSamples});
  launch_on<TakeSamples, SampleBatch>(items);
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

extern "C" const Driver cgx_cuda_driver = {combine,      measure_matrices, sketch_series, sample_series,
                                           is_capturing, beside_captures,  pci_bus_id};

}  // namespace cgx::codec::cuda
