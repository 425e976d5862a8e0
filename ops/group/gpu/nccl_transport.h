#pragma once

#include <functional>

#include "ops/group/gpu/gpu_device.h"
#include "ops/group/gpu/nccl.h"
#include "ops/transport/transport.h"

namespace cgx::group {

// Runs `transfers` as one NCCL group, and returns the work of them all.
WorkPtr in_one_group(c10d::Backend& nccl, const std::function<void()>& transfers);

// NCCL's all-to-all and all-gather, on the current stream. An exchange of unequal messages is one group of
// sends and receives, which run on NCCL's stream; the current one waits for them in `receive`, and never the
// host.
//
// NCCL has no tags, and matches messages by their order. The pipeline's is the same on every rank, provided
// that nobody else uses the communicator.
class NcclTransport final : public transport::StreamTransport {
 public:
  // `backend` is that of `nccl`.
  NcclTransport(const Nccl& nccl, c10d::Backend& backend, const GpuDevice& device)
      : nccl_(nccl), backend_(backend), device_(device) {}

  void all_to_all(std::byte* from, std::byte* into, std::size_t size) override;
  void all_gather(std::byte* parts, std::size_t size) override;
  std::unique_ptr<transport::Channel> open(int number) override;
  void abort() noexcept override {}  // the host never waits here

 private:
  class NcclChannel;

  const Nccl& nccl_;
  c10d::Backend& backend_;
  const GpuDevice& device_;
};

}  // namespace cgx::group
