#include "ops/group/host_engine.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/ThreadLocalState.h>

#include <algorithm>
#include <thread>

#include "ops/c10d/versions.h"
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

// From a dense tensor's first byte to its last.
std::span<const std::byte> memory_of(const at::Tensor& tensor) {
  return {static_cast<const std::byte*>(tensor.const_data_ptr()),
          at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size())};
}

}  // namespace

class HostEngine::HostTask final : public Worker::Task {
 public:
  HostTask(HostEngine& engine, const Operation& operation, bool can_fail_cleanly)
      : work(c10::make_intrusive<QueuedWork>(engine.gloo_->getRank(), operation.type,
                                             operation.route.pipelined ? "cgx:all_reduce" : nullptr,
                                             operation.outputs)),
        route(operation.route),
        carried(operation.carried),
        callbacks_(engine.callbacks_),
        can_fail_cleanly_(can_fail_cleanly) {
    for (const at::Tensor& tensor : operation.outputs) {
      if (tensor.is_cpu() && tensor.layout() == at::kStrided) outputs.push_back(memory_of(tensor));
    }
  }

  void run() override {
    const at::ThreadLocalStateGuard as_the_caller(caller_);  // for inference mode, and the profiler
    const at::NoGradGuard no_grad;
    step();
  }
  Blob read_values() override { return carried ? carried->read() : Blob(); }
  void complete(std::exception_ptr error) override { work->complete(error, callbacks_); }
  bool can_fail_cleanly(const std::exception& error) const override {
    // A lost connection. The type cannot be caught, as it is in a header that torch does not ship.
    return can_fail_cleanly_ && c10::demangle(typeid(error).name()) != "gloo::IoException";
  }

  const c10::intrusive_ptr<QueuedWork> work;
  const Route route;
  const std::optional<CarriedValues> carried;
  std::function<void()> step;
  collective::Reduction reduction;  // on the CPU's pipeline; it has its data at once if it runs in place

 private:
  CallbackPool& callbacks_;
  const bool can_fail_cleanly_;
  const at::ThreadLocalState caller_;
};

HostEngine::HostEngine(const GroupContext& context, c10::intrusive_ptr<c10d::Backend> gloo)
    : context_(context),
      gloo_(std::move(gloo)),
      gloo_transport_(gloo_, control::kNeverTimesOut),
      threads_(kernel_threads(context.membership())),
      pipelines_(context_, gloo_transport_),
      worker_(std::make_shared<Worker>(context.monitor)) {
  versions::set_timeout(*gloo_, control::kNeverTimesOut);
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
                                                  std::unique_ptr<HostTask> task) {
  c10::intrusive_ptr<QueuedWork> work = task->work;
  work->set_place(worker_, worker_->submit(operation.call, operation.timeout, std::move(task)));
  return work;
}

WorkPtr HostEngine::run(Operation operation) {
  auto task = std::make_unique<HostTask>(*this, operation, !operation.route.pipelined);
  if (operation.carried) {
    operation.call.fold = operation.carried->fold();
    task->step = [self = task.get(), size = gloo_->getSize()] {
      self->carried->write(std::move(self->result), size);
    };
  } else if (operation.route.pipelined) {
    const at::Tensor& tensor = operation.outputs[0];
    task->reduction = std::move(operation.reduction);
    if (tensor.is_contiguous() && !tensor.is_neg())
      task->reduction.data = static_cast<std::byte*>(tensor.data_ptr());
    task->step = [this, tensor, self = task.get()] { run_pipeline(*self, tensor); };
  } else {
    task->step = [this, operation] { run_on_gloo(operation); };
  }
  return submit(operation, std::move(task));
}

c10::intrusive_ptr<QueuedWork> HostEngine::run_instead(const Operation& operation, std::function<void()> step,
                                                       bool can_fail_cleanly) {
  auto task = std::make_unique<HostTask>(*this, operation, can_fail_cleanly);
  task->step = std::move(step);
  return submit(operation, std::move(task));
}

void HostEngine::run_on_gloo(const Operation& operation) {
  const auto staging = std::make_shared<Staging>(Staging::for_gloo(operation.op, gloo_->getSize()));
  if (is_tiny(operation)) {
    wait_for(operation.issue(*gloo_, *staging));
  } else {
    gloo_thread_.run([gloo = gloo_, staging, issue = operation.issue, caller = at::ThreadLocalState()] {
      const at::ThreadLocalStateGuard as_the_caller(caller);
      wait_for(issue(*gloo, *staging));
    });
  }
  staging->finish();
}

void HostEngine::run_pipeline(HostTask& task, const at::Tensor& tensor) {
  if (gloo_->getSize() == 1) return;
  Staging staging = Staging::for_gloo(std::nullopt, 1);
  const bool in_place = task.reduction.data != nullptr;
  if (!in_place) task.reduction.data = static_cast<std::byte*>(staging.in_place(tensor).data_ptr());
  // A later call on the same tensor must not start early, and a copy would hide that from the pipeline.
  const auto upcoming = [&]() -> const collective::Reduction* {
    const auto* next = in_place ? static_cast<const HostTask*>(worker_->upcoming()) : nullptr;
    const bool ready =
        next != nullptr && next->route.path() == task.route.path() && next->reduction.data != nullptr;
    return ready ? &next->reduction : nullptr;
  };
  pipelines_.get(task.route, [this] { return make_device(); }).run(task.reduction, std::cref(upcoming));
  staging.finish();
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
