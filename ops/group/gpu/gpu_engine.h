#pragma once

#include <mutex>
#include <vector>

#include "ops/group/gpu/context.h"
#include "ops/group/gpu/nccl_engine.h"
#include "ops/group/gpu/staged_engine.h"

namespace cgx::group {

// The engine for a group's tensors on this process's GPU. It sends each call over NCCL or through the host,
// by what the ranks have agreed on: the call and the settings.
class GpuEngine final : public Engine {
 public:
  GpuEngine(GpuContext context, c10::Device device);

  WorkPtr run(Operation operation) override;
  WorkPtr run(PipelinedOperation operation) override;
  WorkPtr run_with(int peer, Operation operation) override;
  void abort() noexcept override;

  // After the host's engine has finished, which covers the collectives.
  void finish() override { nccl_.finish(); }

  // Transfers that must be able to proceed in any order.
  std::vector<WorkPtr> run_together(const std::vector<Transfer>& transfers);

  // On the host, once the current stream has caught up.
  WorkPtr barrier(Operation operation);

  // After the group's goodbye: this may wait for ranks that have to learn that we are gone.
  void close() noexcept { nccl_.close(); }

 private:
  void check_call(const std::string& call, const std::vector<at::Tensor>& tensors) const;
  void check_transfer(const Transfer& transfer) const;
  bool goes_over_mpi(const PipelinedOperation& operation) const;
  WorkPtr remember_staged(WorkPtr work);
  void await_staged();

  const GpuContext context_;
  const c10::Device device_;
  NcclEngine nccl_;
  StagedEngine staged_;

  std::mutex mutex_;
  WorkPtr last_staged_;
};

}  // namespace cgx::group
