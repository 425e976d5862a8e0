#pragma once

#include <functional>

#include "ops/group/gpu/gpu_device.h"
#include "ops/transport/transport.h"

namespace cgx::group {

// Runs `transfers` as one NCCL group, and returns the work of them all.
WorkPtr in_one_group(c10d::Backend& nccl, const std::function<void()>& transfers);

// Carries each exchange as one group of NCCL's sends and receives, which run on NCCL's stream after all that
// is on the current one. It is the current stream that waits in `receive` and `flush`, never the host.
//
// NCCL has no tags, and matches messages by their order. The pipeline's is the same on every rank, provided
// that it is not told of upcoming reductions and that nobody else uses the communicator.
class NcclTransport final : public transport::Transport {
 public:
  NcclTransport(c10d::Backend& nccl, const GpuDevice& device) : nccl_(nccl), device_(device) {}

  std::unique_ptr<transport::Channel> open(int number) override;
  void abort() noexcept override {}  // the host never waits here

 private:
  c10d::Backend& nccl_;
  const GpuDevice& device_;
};

}  // namespace cgx::group
