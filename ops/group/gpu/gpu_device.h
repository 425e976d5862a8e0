#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <memory>

#include "ops/collective/pipeline.h"
#include "ops/group/gpu/kernel.h"
#include "ops/group/operation.h"

namespace cgx::group {

// A GPU, as the pipeline sees it. Kernels and memory go on the current stream, which must always be the same.
class GpuDevice final : public collective::Device {
 public:
  // Of the transport.
  enum class Needs : std::uint8_t {
    kStreamOrder,      // NCCL
    kFinishedKernels,  // an MPI that reads GPU memory
    kHostMemory,       // any other. The kernels read and write pinned memory directly, which spares a copy
  };

  GpuDevice(c10::Device device, Needs needs)
      : device_(device), needs_(needs), driver_(driver_for(device.type())) {}

  void combine(std::span<const codec::Piece> pieces, codec::Dtype dtype,
               std::span<const codec::Source> sources, float divisor,
               const codec::Destination& destination) override;

  std::shared_ptr<std::byte[]> allocate(std::size_t bytes) override;

  // Those bytes as a view of their allocation, which torch's allocator can then track across streams.
  at::Tensor view(const std::byte* first, std::size_t size) const;

 private:
  const c10::Device device_;
  const Needs needs_;
  const codec::cuda::Driver& driver_;
  std::map<const std::byte*, at::Tensor> allocations_;
};

// Queues a pipelined operation on the current stream.
void reduce_on_gpu(collective::Pipeline& pipeline, const Operation& operation);

}  // namespace cgx::group
