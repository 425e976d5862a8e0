// The Driver: its kernels, and the code that launches them. This file also compiles as plain C++ against the
// tests' emulation.

#include "ops/codec/cuda/driver.h"

#include <algorithm>
#include <array>
#include <limits>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "ops/codec/cuda/tile.cuh"
#include "ops/codec/half.h"

namespace cgx::codec::cuda {

cudaStream_t current_stream();  // torch's

namespace {

constexpr int kLaunchBlockSize = kWarpsPerLaunchBlock * kWarpSize;

// Three blocks to a multiprocessor leave each thread 168 registers. With the 128 that four leave, it spills.
__global__ void __launch_bounds__(kLaunchBlockSize, 3) combine_kernel(const __grid_constant__ Job job) {
  const std::int64_t tile = std::int64_t{blockIdx.x} * kWarpsPerLaunchBlock + threadIdx.x / kWarpSize;
  if (tile < job.tiles) combine_tile(job, tile);
}

// kMomentSums neighbouring threads take a block, and each keeps one of its partial sums.
__global__ void scale_kernel(const Scaling job) {
  const std::int64_t thread = std::int64_t{blockIdx.x} * kLaunchBlockSize + threadIdx.x;
  const auto lane = static_cast<int>(threadIdx.x % kMomentSums);
  const std::int64_t start = thread / kMomentSums * job.block_size;
  const auto count = static_cast<int>(std::clamp<std::int64_t>(job.numel - start, 0, job.block_size));
  const auto moment = [&](int i) { return load_value(job.moments, job.moment_dtype, start + i); };

  const int dealt = count - count % kMomentSums;
  float partial = 0;
  float total = 0;
  for (int i = lane; i < dealt; i += kMomentSums) partial += moment(i);
  for (int i = dealt; i < count; ++i) total += moment(i);
  for (int i = 0; i < kMomentSums; ++i)
    total += __uint_as_float(__shfl_sync(kWholeWarp, __float_as_uint(partial), i, kMomentSums));

  const float gain = gain_for(total, count);
  if (gain == 0) return;
  for (int i = lane; i < count; i += kMomentSums) {
    const float value = load_value(job.values, job.dtype, start + i);
    store_value(scaled(value, moment(i), gain, job.divides), job.dtype, start + i, job.values);
  }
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
  const std::int64_t blocks = divide_up(threads, kLaunchBlockSize);
  if (blocks == 0) return;
  if (blocks > std::numeric_limits<int>::max())
    check(cudaErrorInvalidConfiguration, "take so many blocks at once");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(kLaunchBlockSize);
  config.stream = current_stream();
  check(cudaLaunchKernelEx(&config, kernel, argument), "launch its CUDA kernel");
}

Tiling tiling_of(const Piece& piece, bool has_codes, std::int64_t first_tile) {
  const int size = has_codes ? piece.settings.block_size : kTileValues;
  const auto threads = static_cast<unsigned>(divide_up(std::min(size, kTileValues), kThreadValues));
  const auto group_size = static_cast<int>(std::bit_ceil(threads));
  const std::int64_t rest = piece.numel % size;
  const bool isolates = has_codes && traits_of(piece.settings.codec).power_of_two && rest > 0;
  const std::int64_t blocks = isolates ? piece.numel / size : divide_up(piece.numel, size);
  const std::int64_t tiles = divide_up(blocks, kWarpSize / group_size) + (isolates ? 1 : 0);
  const auto stride = static_cast<int>(has_codes ? block_bytes(piece.settings, size) : 0);
  return {first_tile, first_tile + tiles,
          size,       stride,
          group_size, isolates ? code_count(piece.settings.codec, rest) / kThreadValues : 0};
}

struct FreeInOrder {
  cudaStream_t stream;
  void operator()(void* memory) const { cudaFreeAsync(memory, stream); }
};
using StreamMemory = std::unique_ptr<void, FreeInOrder>;

// Returns the device memory that a long list needs until the kernel has been queued.
template <typename Item, int Capacity>
StreamMemory fill(List<Item, Capacity>& list, std::span<const Item> items, cudaStream_t stream) {
  list.size = static_cast<int>(items.size());
  if (list.size <= Capacity) {
    std::copy(items.begin(), items.end(), list.items);
    return {nullptr, {stream}};
  }
  void* memory = nullptr;
  check(cudaMallocAsync(&memory, items.size_bytes(), stream), "allocate its kernel's arguments");
  StreamMemory owner(memory, {stream});
  // CUDA stages a copy of up to 64 KiB from pageable memory, and returns without waiting for the stream.
  constexpr std::size_t kStagedBytes = 64 << 10;
  const std::span<const std::byte> bytes = std::as_bytes(items);
  for (std::size_t done = 0; done < bytes.size(); done += kStagedBytes) {
    check(cudaMemcpyAsync(static_cast<std::byte*>(memory) + done, &bytes[done],
                          std::min(bytes.size() - done, kStagedBytes), cudaMemcpyHostToDevice, stream),
          "copy its kernel's arguments");
  }
  list.on_device = static_cast<const Item*>(memory);
  return owner;
}

void combine(std::span<const Piece> pieces, Dtype dtype, std::span<const Source> sources, float divisor,
             const Destination& destination) {
  const auto is_packed = [](const auto& operand) { return operand.form == Form::kPacked; };
  const bool any_packed = is_packed(destination) || std::any_of(sources.begin(), sources.end(), is_packed);
  Job job{};
  thread_local std::vector<TiledPiece> tasks;  // keeps its capacity between calls
  tasks.clear();
  for (const Piece& piece : pieces) {
    if (piece.numel == 0) continue;
    tasks.push_back({piece, tiling_of(piece, any_packed && !piece.settings.exact(), job.tiles)});
    job.tiles = tasks.back().tiling.end_tile;
  }
  if (tasks.empty()) return;

  job.dtype = dtype;
  job.unchanged = sources.size() == 1 && sources[0].weight == 1 && divisor == 1;
  job.divisor = divisor;
  job.reciprocal = has_exact_reciprocal(divisor) ? 1 / divisor : 0;
  job.destination = destination;
  const StreamMemory source_memory = fill(job.sources, sources, current_stream());
  const StreamMemory task_memory = fill(job.tasks, std::span<const TiledPiece>(tasks), current_stream());
  launch(combine_kernel, job, job.tiles * kWarpSize);
}

void scale(const Scaling& scaling) {
  launch(scale_kernel, scaling, divide_up(scaling.numel, scaling.block_size) * kMomentSums);
}

bool is_capturing() {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(current_stream(), &status), "ask about graph capture");
  return status != cudaStreamCaptureStatusNone;
}

void relax_capture_mode() {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode), "set its thread's mode of graph capture");
}

std::string pci_bus_id(int device) {
  std::array<char, 32> id{};
  check(cudaDeviceGetPCIBusId(id.data(), id.size(), device), "read a GPU's PCI address");
  return id.data();
}

}  // namespace

extern "C" const Driver cgx_cuda_driver = {combine, scale, is_capturing, relax_capture_mode, pci_bus_id};

}  // namespace cgx::codec::cuda
