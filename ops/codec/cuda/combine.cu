// Describes a call to the kernel and launches it. This file also compiles as plain C++ against the tests'
// emulation.

#include "ops/codec/cuda/combine.h"

#include <algorithm>
#include <limits>
#include <memory>
#include <vector>

#include "ops/codec/cuda/check.h"
#include "ops/codec/cuda/tile.cuh"

namespace cgx::codec::cuda {
namespace {

constexpr int kLaunchBlockSize = kWarpsPerLaunchBlock * kWarpSize;

// Three blocks to a multiprocessor leave each thread 168 registers. With the 128 that four leave, it spills.
__global__ void __launch_bounds__(kLaunchBlockSize, 3) combine_kernel(const __grid_constant__ Job job) {
  const std::int64_t tile = std::int64_t{blockIdx.x} * kWarpsPerLaunchBlock + threadIdx.x / kWarpSize;
  if (tile < job.tiles) combine_tile(job, tile);
}

std::int64_t divide_up(std::int64_t count, std::int64_t size) {
  return (count + size - 1) / size;
}

Tiling tiling_of(const Piece& piece, bool has_codes, std::int64_t first_tile) {
  const int size = has_codes ? piece.settings.block_size : kTileValues;
  const int group_size = hadamard::padded_size(std::min(size, kTileValues)) / kThreadValues;
  const bool isolates = has_codes && piece.settings.codec == Codec::kHadamard && piece.numel % size != 0;
  const std::int64_t blocks = isolates ? piece.numel / size : divide_up(piece.numel, size);
  const std::int64_t tiles = divide_up(blocks, kWarpSize / group_size) + (isolates ? 1 : 0);
  const auto stride = static_cast<int>(has_codes ? block_bytes(piece.settings, size) : 0);
  return {first_tile, first_tile + tiles, size, stride, group_size, isolates};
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

}  // namespace

void combine(std::span<const Piece> pieces, Dtype dtype, std::span<const Source> sources, float divisor,
             const Destination& destination, cudaStream_t stream) {
  const auto is_packed = [](const auto& operand) { return operand.form == Form::kPacked; };
  const bool any_packed = is_packed(destination) || std::any_of(sources.begin(), sources.end(), is_packed);
  Job job{};
  thread_local std::vector<Task> tasks;  // keeps its capacity between calls
  tasks.clear();
  for (const Piece& piece : pieces) {
    if (piece.numel == 0) continue;
    tasks.push_back({piece, tiling_of(piece, any_packed && !piece.settings.exact(), job.tiles)});
    job.tiles = tasks.back().tiling.end_tile;
  }
  if (tasks.empty()) return;
  const std::int64_t launch_blocks = divide_up(job.tiles, kWarpsPerLaunchBlock);
  if (launch_blocks > std::numeric_limits<int>::max())
    check(cudaErrorInvalidConfiguration, "take so many blocks at once");

  job.dtype = dtype;
  job.unchanged = sources.size() == 1 && sources[0].weight == 1 && divisor == 1;
  job.divisor = divisor;
  job.reciprocal = has_exact_reciprocal(divisor) ? 1 / divisor : 0;
  job.destination = destination;
  const StreamMemory source_memory = fill(job.sources, sources, stream);
  const StreamMemory task_memory = fill(job.tasks, std::span<const Task>(tasks), stream);

  cudaLaunchConfig_t launch{};
  launch.gridDim = dim3(static_cast<unsigned>(launch_blocks));
  launch.blockDim = dim3(kLaunchBlockSize);
  launch.stream = stream;
  check(cudaLaunchKernelEx(&launch, combine_kernel, job), "launch its CUDA kernel");
}

}  // namespace cgx::codec::cuda
