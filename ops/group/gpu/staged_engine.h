#pragma once

#include <memory>
#include <mutex>

#include "ops/group/gpu/context.h"
#include "ops/group/gpu/gpu_pipeline.h"
#include "ops/group/gpu/stream_event.h"

namespace cgx::group {

// Runs a GPU's collectives over the host's transports, which know nothing of streams. So they run on the
// worker, which waits for a side stream wherever it must, and are complete on the GPU when their work is.
class StagedEngine {
 public:
  StagedEngine(const GpuContext& context, c10::Device device)
      : context_(context), stream_(side_stream(device)) {}
  ~StagedEngine();

  WorkPtr run(Operation operation);
  WorkPtr run(const PipelinedOperation& operation);

  void abort() noexcept;

 private:
  GpuPipeline& pipeline(bool over_mpi);
  std::unique_ptr<GpuPipeline> build(bool over_mpi) const;

  const GpuContext& context_;
  const c10::Stream stream_;

  std::mutex mutex_;  // for `abort`
  bool aborted_ = false;
  std::unique_ptr<GpuPipeline> over_gloo_;
  std::unique_ptr<GpuPipeline> over_mpi_;
};

}  // namespace cgx::group
