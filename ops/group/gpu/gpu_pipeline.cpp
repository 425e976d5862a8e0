#include "ops/group/gpu/gpu_pipeline.h"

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

at::Tensor GpuDevice::view(const transport::Message& message) const {
  const auto& [data, memory] = *std::prev(allocations_.upper_bound(message.data));
  return memory.narrow(0, message.data - data, static_cast<std::int64_t>(message.size));
}

GpuPipeline::GpuPipeline(const GpuContext& context, c10::Device device, GpuDevice::Needs needs,
                         const Connect& connect)
    : device_(device, needs), transport_(connect(device_)) {
  using collective::Pipeline;
  using collective::Topology;
  const control::Membership& membership = context.monitor->membership();
  const Config& config = context.config;
  const std::vector<std::vector<int>> hosts = membership.hosts();
  Topology topology = hosts.size() == 1 || !config.hierarchy
                          ? Topology::flat(membership.size(), membership.rank)
                          : Topology(hosts, membership.rank);
  // A segment costs the host several launches, and the kernels are far faster than any link. So segments are
  // as large as the scratch memory allows.
  const std::int64_t packed = config.scratch_bytes / Pipeline::kSlots;
  const collective::SegmentLimits limits =
      Pipeline::fit(topology, {8 * packed, packed}, config.scratch_bytes);
  const collective::Links links{&device_, transport_.get(), transport_.get(),
                                config.compress_within_host.value_or(true)};
  pipeline_ = std::make_unique<Pipeline>(std::move(topology), links, limits);
}

void GpuPipeline::run(const at::Tensor& tensor, collective::Reduction reduction) {
  TORCH_CHECK(std::exchange(in_step_, false), "an earlier compressed all-reduce failed on this GPU");
  Staging staging = Staging::for_nccl({}, 1, {});
  reduction.data = static_cast<std::byte*>(staging.in_place(tensor).data_ptr());
  pipeline_->run(reduction);
  staging.finish();
  in_step_ = true;
}

}  // namespace cgx::group
