#include "ops/group/gpu/gpu_device.h"

#include <ATen/ATen.h>

#include "ops/group/gpu/stream_event.h"

namespace cgx::group {

void GpuDevice::combine(std::span<const codec::Piece> pieces, codec::Dtype dtype,
                        std::span<const codec::Source> sources, float divisor,
                        const codec::Destination& destination) {
  driver_.combine(pieces, dtype, sources, divisor, destination);
  if (needs_ != Needs::kStreamOrder) current_stream(device_).synchronize();
}

std::shared_ptr<std::byte[]> GpuDevice::allocate(std::size_t bytes) {
  if (needs_ == Needs::kHostMemory) {
    const auto pinned = std::make_shared<c10::DataPtr>(
        at::globalContext().getPinnedMemoryAllocator(device_.type())->allocate(bytes));
    return {pinned, static_cast<std::byte*>(pinned->get())};
  }
  const at::Tensor memory =
      at::empty({static_cast<std::int64_t>(bytes)}, at::TensorOptions(device_).dtype(at::kByte));
  // Kernels that are still queued may use the memory that the allocator hands out, and MPI would not wait.
  if (needs_ == Needs::kFinishedKernels) current_stream(device_).synchronize();
  auto* const data = static_cast<std::byte*>(memory.data_ptr());
  allocations_[data] = memory;
  return {data, [this](const std::byte* freed) { allocations_.erase(freed); }};
}

at::Tensor GpuDevice::view(const std::byte* first, std::size_t size) const {
  const auto& [data, memory] = *std::prev(allocations_.upper_bound(first));
  return memory.narrow(0, first - data, static_cast<std::int64_t>(size));
}

void reduce_on_gpu(collective::Pipeline& pipeline, const Operation& operation) {
  Staging staging = Staging::for_nccl({}, 1, {});
  collective::Reduction reduction = operation.reduction;
  reduction.data = static_cast<std::byte*>(staging.in_place(operation.outputs[0]).data_ptr());
  pipeline.run(reduction);
  staging.finish();
}

}  // namespace cgx::group
