#include "ops/group/host_engine.h"

#include <ATen/Parallel.h>
#include <ATen/ThreadLocalState.h>

#include <algorithm>
#include <thread>

#include "ops/collective/host_device.h"
#include "ops/group/description.h"
#include "ops/group/typed_transfers.h"

namespace cgx::group {
namespace {

// No more than torch may use, nor than this rank's share of the host. Beyond a few, memory sets the pace.
int kernel_threads(const control::Membership& membership) {
  const auto share = static_cast<int>(std::thread::hardware_concurrency() / neighbours_in(membership).size());
  return std::max(1, std::min({at::get_num_threads(), usable_cores(), share, 8}));
}

// Such messages travel in one packet, so a connection cannot close halfway through them.
bool is_tiny(const Operation& operation) {
  std::int64_t bytes = 0;
  for (const at::Tensor& tensor : operation.tensors()) bytes += tensor.numel() * tensor.element_size();
  return bytes <= 1024;
}

}  // namespace

class HostEngine::QueuedTask : public Worker::Task {
 public:
  QueuedTask(HostEngine& engine, const Operation& operation)
      : work(c10::make_intrusive<QueuedWork>(engine.gloo_->getRank(), operation.type,
                                             operation.route.pipelined ? "cgx:all_reduce" : nullptr,
                                             operation.outputs)),
        engine_(engine) {}

  void run() final {
    const at::ThreadLocalStateGuard as_the_caller(caller_);  // for inference mode, and the profiler
    const at::NoGradGuard no_grad;
    execute();
  }
  void complete(std::exception_ptr error) final { work->complete(error, engine_.callbacks_); }
  bool can_fail_cleanly() const final { return stays_in_step_; }

  const c10::intrusive_ptr<QueuedWork> work;

 protected:
  virtual void execute() = 0;

  HostEngine& engine_;
  bool stays_in_step_ = false;

 private:
  const at::ThreadLocalState caller_;
};

class HostEngine::StepTask final : public QueuedTask {
 public:
  StepTask(HostEngine& engine, const Operation& operation, std::function<void()> step, bool can_fail_cleanly)
      : QueuedTask(engine, operation), step_(std::move(step)) {
    stays_in_step_ = can_fail_cleanly;
  }

 private:
  void execute() override { step_(); }

  const std::function<void()> step_;
};

class HostEngine::GlooTask final : public QueuedTask {
 public:
  GlooTask(HostEngine& engine, Operation& operation)
      : QueuedTask(engine, operation),
        staging_(std::make_shared<Staging>(Staging::for_gloo(operation.op, engine.gloo_->getSize()))),
        issue_(std::move(operation.issue)),
        is_tiny_(is_tiny(operation)) {
    stays_in_step_ = true;
  }

 private:
  void execute() override {
    auto transfer = [gloo = engine_.gloo_, staging = staging_, issue = issue_] {
      wait_for(issue(*gloo, *staging));
    };
    try {
      if (is_tiny_) {
        transfer();
      } else {
        engine_.gloo_thread_.run([transfer, caller = at::ThreadLocalState()] {
          const at::ThreadLocalStateGuard as_the_caller(caller);
          transfer();
        });
      }
    } catch (const std::exception& error) {
      // The type cannot be caught, as it is in a header that torch does not ship.
      stays_in_step_ = c10::demangle(typeid(error).name()) != "gloo::IoException";
      throw;
    }
    staging_->finish();
  }

  const std::shared_ptr<Staging> staging_;
  const decltype(Operation::issue) issue_;
  const bool is_tiny_;
};

class HostEngine::PipelineTask final : public QueuedTask {
 public:
  PipelineTask(HostEngine& engine, Operation& operation)
      : QueuedTask(engine, operation),
        tensor_(operation.outputs[0]),
        route_(operation.route),
        reduction_(std::move(operation.reduction)) {
    if (tensor_.is_contiguous() && !tensor_.is_neg()) point_at(tensor_);
  }

 private:
  void point_at(const at::Tensor& values) { reduction_.data = static_cast<std::byte*>(values.data_ptr()); }

  collective::Pipeline& pipeline() const {
    return engine_.pipelines_.get(route_, [this] { return engine_.make_device(); });
  }

  void execute() override {
    if (engine_.gloo_->getSize() == 1) return;
    Staging staging = Staging::for_gloo(std::nullopt, 1);
    if (reduction_.data == nullptr) point_at(staging.in_place(tensor_));
    // A later call on the same tensor must not start early, and a copy would hide that from the pipeline.
    const bool in_place = reduction_.data == tensor_.data_ptr();
    pipeline().run(reduction_, [&] { return in_place ? upcoming() : nullptr; });
    staging.finish();
  }

  const collective::Reduction* upcoming() const {
    const auto* next = dynamic_cast<const PipelineTask*>(engine_.worker_->upcoming());
    const bool ready =
        next != nullptr && next->route_.path() == route_.path() && next->reduction_.data != nullptr;
    return ready ? &next->reduction_ : nullptr;
  }

  const at::Tensor tensor_;
  const Route route_;
  collective::Reduction reduction_;
};

HostEngine::HostEngine(const GroupContext& context, c10::intrusive_ptr<c10d::Backend> gloo)
    : context_(context),
      gloo_(std::move(gloo)),
      gloo_transport_(gloo_),
      threads_(kernel_threads(context.membership())),
      pipelines_(context_, gloo_transport_),
      worker_(std::make_shared<Worker>(context.monitor)) {
  gloo_->setTimeout(control::kNeverTimesOut);
}

// Not at::parallel_for: OpenMP would start a second team, whose threads spin beside those of the backward
// pass.
std::shared_ptr<collective::Device> HostEngine::make_device() {
  return std::make_shared<collective::HostDevice>(threads_, [this](int threads, const auto& work) {
    if (!helpers_) helpers_ = std::make_unique<c10::ThreadPool>(threads_ - 1);
    for (int thread = 1; thread < threads; ++thread) helpers_->run([&work, thread] { work(thread); });
    work(0);
    helpers_->waitWorkComplete();
  });
}

c10::intrusive_ptr<QueuedWork> HostEngine::submit(const Operation& operation,
                                                  std::unique_ptr<QueuedTask> task) {
  c10::intrusive_ptr<QueuedWork> work = task->work;
  work->set_place(worker_, worker_->submit(operation.call, operation.timeout, std::move(task)));
  return work;
}

WorkPtr HostEngine::run(Operation operation) {
  if (operation.route.pipelined) return submit(operation, std::make_unique<PipelineTask>(*this, operation));
  return submit(operation, std::make_unique<GlooTask>(*this, operation));
}

c10::intrusive_ptr<QueuedWork> HostEngine::run_instead(const Operation& operation, std::function<void()> step,
                                                       bool can_fail_cleanly) {
  return submit(operation, std::make_unique<StepTask>(*this, operation, std::move(step), can_fail_cleanly));
}

WorkPtr HostEngine::transfer(const Operation& operation) {
  control::Monitor& monitor = *context_.monitor;
  const control::Wait wait{operation.call.text, operation.timeout, 0, operation.peer};
  monitor.throw_if_broken(wait.text);
  Staging staging = Staging::for_gloo(std::nullopt, gloo_->getSize());
  TypedTransfers typed(*gloo_, monitor, describe(operation.tensors()).text);
  WorkPtr work;
  try {
    const at::NoGradGuard no_grad;
    work = operation.issue(monitor.checks_agreement() ? typed : *gloo_, staging);
  } catch (const c10::Error&) {
    throw;  // an argument was refused, and nothing was sent
  } catch (const std::runtime_error& error) {
    monitor.settle(wait, message_of(error));
  }
  return c10::make_intrusive<PeerWork>(std::move(work), std::move(staging), context_.monitor, wait,
                                       typed.from_any_peer());
}

// This barrier exists to report, within its own timeout, the ranks that do not come. So it is not announced.
void HostEngine::monitored_barrier(const c10d::BarrierOptions& options, bool wait_all_ranks) {
  control::Monitor& monitor = *context_.monitor;
  worker_->drain();
  const control::Wait wait{"monitored_barrier()", control::kNeverTimesOut};
  monitor.throw_if_broken(wait.text);
  const control::Monitor::Watch watch(monitor, wait);
  try {
    gloo_->monitoredBarrier(options, wait_all_ranks);
  } catch (const std::exception&) {
    monitor.throw_if_broken(wait.text);
    throw;
  }
}

void HostEngine::abort() noexcept {
  pipelines_.abort();
  gloo_transport_.abort();
  gloo_thread_.abort();
}

// Callbacks may make further calls, so the worker stops after them.
void HostEngine::finish() {
  worker_->drain();
  callbacks_.stop();
  worker_->stop();
  callbacks_.stop();
}

}  // namespace cgx::group
