#pragma once

#include <c10/core/thread_pool.h>

#include <memory>

#include "base/thread.h"
#include "ops/group/callback_pool.h"
#include "ops/group/operation.h"
#include "ops/group/pipelines.h"
#include "ops/group/work.h"
#include "ops/group/worker.h"
#include "ops/transport/gloo.h"

namespace cgx::group {

// Runs a group's operations on the host: its worker runs the pipelines and hands the rest to Gloo. The GPU's
// engine takes its place in the order of the calls through this one.
class HostEngine {
 public:
  HostEngine(const GroupContext& context, c10::intrusive_ptr<c10d::Backend> gloo);
  ~HostEngine() { worker_->stop(); }  // a waiting caller may keep the worker itself a while longer

  WorkPtr run(Operation operation);
  // Runs `step` on the worker, in the place of the operation. The group survives an error only if every rank
  // has it, and `can_fail_cleanly`.
  c10::intrusive_ptr<QueuedWork> run_instead(const Operation& operation, std::function<void()> step,
                                             bool can_fail_cleanly);
  // A send or a receive, which takes no place in the order of the collectives.
  WorkPtr transfer(const Operation& operation);
  void monitored_barrier(const c10d::BarrierOptions& options, bool wait_all_ranks);

  // For a step on the worker.
  Pipelines& pipelines() { return pipelines_; }

  // Waits until every call so far is complete.
  void drain() { worker_->drain(); }
  // Makes all present and future waits throw. Runs on the monitor's thread.
  void abort() noexcept;
  // Waits for all that has been started, and takes no more.
  void finish();

 private:
  class HostTask;

  c10::intrusive_ptr<QueuedWork> submit(const Operation& operation, std::unique_ptr<HostTask> task);
  void run_on_gloo(const Operation& operation);
  void run_pipeline(HostTask& task, const at::Tensor& tensor);
  std::shared_ptr<collective::Device> make_device();

  const GroupContext context_;
  const c10::intrusive_ptr<c10d::Backend> gloo_;
  transport::Gloo gloo_transport_;
  const int threads_;
  std::unique_ptr<c10::ThreadPool> helpers_;
  Pipelines pipelines_;
  // When a connection closes, Gloo does not wake a collective whose message was half sent or half read.
  AbandonableThread gloo_thread_;
  CallbackPool callbacks_;
  const std::shared_ptr<Worker> worker_;
};

}  // namespace cgx::group
