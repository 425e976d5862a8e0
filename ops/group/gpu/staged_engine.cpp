#include "ops/group/gpu/staged_engine.h"

#include <c10/core/StreamGuard.h>

#include <tuple>

#include "ops/group/gpu/gpu_work.h"
#include "ops/transport/gloo.h"
#include "ops/transport/mpi/mpi.h"

namespace cgx::group {

StagedEngine::~StagedEngine() {
  if (aborted_) std::ignore = over_mpi_.release();  // MPI cannot recall a transfer, and may yet write to it
}

WorkPtr StagedEngine::run(Operation operation) {
  const StreamEventPtr ready = std::make_shared<StreamEvent>(current_stream(stream_.device()));
  operation.issue = [this, ready, issue = std::move(operation.issue)](c10d::Backend& gloo, Staging& staging) {
    const c10::StreamGuard guard(stream_);
    ready->hold_back(stream_);
    if (const WorkPtr work = issue(gloo, staging)) work->wait();
    staging.finish();
    stream_.synchronize();
    return WorkPtr();
  };
  return c10::make_intrusive<StagedWork>(context_.gloo->getRank(), context_.host->run(std::move(operation)),
                                         stream_);
}

WorkPtr StagedEngine::run(const PipelinedOperation& operation) {
  return run(Operation{.call = operation.call,
                       .type = c10d::OpType::ALLREDUCE,
                       .outputs = {operation.tensor},
                       .timeout = operation.timeout,
                       .issue = [this, operation](c10d::Backend& gloo, Staging& /*staging*/) {
                         if (gloo.getSize() > 1) {
                           pipeline(operation.over_mpi).run(operation.tensor, operation.reduction);
                         }
                         return WorkPtr();
                       }});
}

GpuPipeline& StagedEngine::pipeline(bool over_mpi) {
  std::unique_ptr<GpuPipeline>& pipeline = over_mpi ? over_mpi_ : over_gloo_;
  if (pipeline) return *pipeline;
  std::unique_ptr<GpuPipeline> built = build(over_mpi);
  const std::scoped_lock lock(mutex_);
  pipeline = std::move(built);
  if (aborted_) pipeline->abort();
  return *pipeline;
}

std::unique_ptr<GpuPipeline> StagedEngine::build(bool over_mpi) const {
  const control::Membership& membership = context_.monitor->membership();
  std::unique_ptr<transport::Transport> transport;
  if (over_mpi) {
    transport = transport::connect_mpi(
        {.rank = membership.members[membership.rank].global_rank,
         .world_size = context_.world_size,
         .members = c10::fmap(membership.members, [](const auto& member) { return member.global_rank; }),
         .name = context_.nonce + "-gpu",
         .timeout = control::kNeverTimesOut,
         .cancelled = [monitor = context_.monitor] { return monitor->is_broken(); }});
  } else {
    transport = std::make_unique<transport::Gloo>(context_.gloo);
  }
  using Needs = GpuDevice::Needs;
  const Needs needs =
      over_mpi && transport::mpi_is_cuda_aware() ? Needs::kFinishedKernels : Needs::kHostMemory;
  return std::make_unique<GpuPipeline>(context_, stream_.device(), needs,
                                       [&](const GpuDevice& /*device*/) { return std::move(transport); });
}

// Gloo is aborted by the host's engine.
void StagedEngine::abort() noexcept {
  const std::scoped_lock lock(mutex_);
  aborted_ = true;
  if (over_mpi_) over_mpi_->abort();
}

}  // namespace cgx::group
