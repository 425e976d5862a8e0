#pragma once

#include <c10/core/thread_pool.h>

#include <memory>

#include "base/thread.h"
#include "ops/collective/host_device.h"
#include "ops/group/callback_pool.h"
#include "ops/group/engine.h"
#include "ops/group/host_pipelines.h"
#include "ops/group/worker.h"
#include "ops/transport/gloo.h"

namespace cgx::group {

// The engine for CPU tensors. Its worker runs the pipelines and hands exact operations to Gloo.
class HostEngine final : public Engine {
 public:
  HostEngine(std::shared_ptr<control::Monitor> monitor, c10::intrusive_ptr<c10d::Backend> gloo,
             HostPipelines::Setting setting);

  ~HostEngine() override { worker_->stop(); }  // a waiting caller may keep the worker itself a while longer

  WorkPtr run(Operation operation) override;
  WorkPtr run(PipelinedOperation operation) override;
  WorkPtr run_with(int peer, Operation operation) override;
  void abort() noexcept override;
  void finish() override;

  // Waits until every call so far is complete.
  void drain() { worker_->drain(); }

  void monitored_barrier(const c10d::BarrierOptions& options, bool wait_all_ranks);

 private:
  class QueuedTask;
  class GlooTask;
  class PipelineTask;

  void run_in_parallel(int threads, const std::function<void(int)>& work);

  const std::shared_ptr<control::Monitor> monitor_;
  const c10::intrusive_ptr<c10d::Backend> gloo_;
  transport::Gloo gloo_transport_;
  const int threads_;
  std::unique_ptr<c10::ThreadPool> helpers_;
  collective::HostDevice device_;
  HostPipelines pipelines_;
  AbandonableThread gloo_thread_;
  CallbackPool callbacks_;
  const std::shared_ptr<Worker> worker_;
};

}  // namespace cgx::group
