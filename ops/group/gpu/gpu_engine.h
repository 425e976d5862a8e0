#pragma once

#include <mutex>
#include <vector>

#include "ops/group/gpu/nccl_engine.h"

namespace cgx::group {

// Runs a group's operations on this process's GPU: over NCCL, or staged through the host.
//
// The host's transports know nothing of streams. So a staged call runs on the worker, which waits for a side
// stream wherever it must, and is complete on the GPU when its work is.
class GpuEngine {
 public:
  GpuEngine(const GroupContext& context, c10::intrusive_ptr<c10d::Store> store,
            std::shared_ptr<HostEngine> host, c10::Device device);

  WorkPtr run(Operation operation);
  // Sends and receives. Those of a batch must be able to proceed in any order.
  std::vector<WorkPtr> transfer(const std::vector<Operation>& operations, bool is_batch);

  // As the host's engine's, and after them.
  void abort() noexcept { nccl_.abort(); }
  void finish() { nccl_.finish(); }
  // After the group's goodbye: this may wait for ranks that have to learn that we are gone.
  void close() noexcept { nccl_.close(); }

 private:
  void check_call(const Operation& operation) const;
  WorkPtr run_staged(Operation operation) const;
  WorkPtr barrier(Operation operation) const;

  const GroupContext context_;
  const std::shared_ptr<HostEngine> host_;
  const c10::Device device_;
  const c10::Stream staging_stream_;
  NcclEngine nccl_;

  std::mutex mutex_;
  WorkPtr last_staged_;
};

}  // namespace cgx::group
