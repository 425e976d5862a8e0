#include "ops/group/host_engine.h"

#include <ATen/Parallel.h>
#include <ATen/ThreadLocalState.h>

#include <algorithm>
#include <thread>

#include "ops/group/description.h"
#include "ops/group/typed_transfers.h"
#include "ops/group/work.h"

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
  for (const auto* tensors : {&operation.inputs, &operation.outputs}) {
    for (const at::Tensor& tensor : *tensors) bytes += tensor.numel() * tensor.element_size();
  }
  return bytes <= 1024;
}

}  // namespace

class HostEngine::QueuedTask : public Worker::Task {
 public:
  QueuedTask(HostEngine& engine, c10::intrusive_ptr<QueuedWork> work)
      : engine_(engine), work_(std::move(work)) {}

  void run() final {
    const at::ThreadLocalStateGuard as_the_caller(caller_);  // for inference mode, and the profiler
    const at::NoGradGuard no_grad;
    execute();
  }

  void complete(std::exception_ptr error) final { work_->complete(error, engine_.callbacks_); }

 protected:
  virtual void execute() = 0;

  HostEngine& engine_;

 private:
  const c10::intrusive_ptr<QueuedWork> work_;
  const at::ThreadLocalState caller_;
};

class HostEngine::GlooTask final : public QueuedTask {
 public:
  GlooTask(HostEngine& engine, c10::intrusive_ptr<QueuedWork> work, const Operation& operation)
      : QueuedTask(engine, std::move(work)),
        staging_(std::make_shared<Staging>(Staging::for_gloo(operation.op, engine.gloo_->getSize()))),
        issue_(operation.issue),
        is_tiny_(is_tiny(operation)) {}

  bool can_fail_cleanly() const override { return !lost_connection_; }

 private:
  void execute() override {
    auto transfer = [gloo = engine_.gloo_, staging = staging_, issue = issue_] {
      if (const WorkPtr work = issue(*gloo, *staging)) work->wait();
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
    } catch (const std::runtime_error& error) {
      // Gloo's own exception types are in headers that torch does not ship.
      lost_connection_ = std::string_view(error.what()).find("gloo/transport/") != std::string_view::npos;
      throw;
    }
    staging_->finish();
  }

  const std::shared_ptr<Staging> staging_;
  const decltype(Operation::issue) issue_;
  const bool is_tiny_;
  bool lost_connection_ = false;
};

class HostEngine::PipelineTask final : public QueuedTask {
 public:
  PipelineTask(HostEngine& engine, c10::intrusive_ptr<QueuedWork> work, PipelinedOperation& operation)
      : QueuedTask(engine, std::move(work)),
        tensor_(operation.tensor),
        reduction_(std::move(operation.reduction)),
        over_mpi_(operation.over_mpi) {
    if (tensor_.is_cpu() && tensor_.is_contiguous() && !tensor_.is_neg()) point_at(tensor_);
  }

  bool can_fail_cleanly() const override { return false; }

 private:
  void point_at(const at::Tensor& values) { reduction_.data = static_cast<std::byte*>(values.data_ptr()); }

  void execute() override {
    if (engine_.gloo_->getSize() == 1) return;
    Staging staging = Staging::for_gloo(std::nullopt, 1);
    if (reduction_.data == nullptr) point_at(staging.in_place(tensor_));
    // A later call on the same tensor must not start early, and a copy would hide that from the pipeline.
    const bool in_place = reduction_.data == tensor_.data_ptr();
    engine_.pipelines_.get(over_mpi_).run(reduction_, [&] { return in_place ? upcoming() : nullptr; });
    staging.finish();
  }

  const collective::Reduction* upcoming() const {
    const auto* next = dynamic_cast<const PipelineTask*>(engine_.worker_->upcoming());
    const bool ready = next != nullptr && next->over_mpi_ == over_mpi_ && next->reduction_.data != nullptr;
    return ready ? &next->reduction_ : nullptr;
  }

  const at::Tensor tensor_;
  collective::Reduction reduction_;
  const bool over_mpi_;
};

HostEngine::HostEngine(std::shared_ptr<control::Monitor> monitor, c10::intrusive_ptr<c10d::Backend> gloo,
                       HostPipelines::Setting setting)
    : monitor_(std::move(monitor)),
      gloo_(std::move(gloo)),
      gloo_transport_(gloo_),
      threads_(kernel_threads(monitor_->membership())),
      device_(threads_, [this](int threads, const auto& work) { run_in_parallel(threads, work); }),
      pipelines_(std::move(setting), *monitor_, gloo_transport_, device_),
      worker_(std::make_shared<Worker>(monitor_)) {
  gloo_->setTimeout(control::kNeverTimesOut);
}

// Not at::parallel_for: OpenMP would start a second team, whose threads spin beside those of the backward
// pass.
void HostEngine::run_in_parallel(int threads, const std::function<void(int)>& work) {
  if (!helpers_) helpers_ = std::make_unique<c10::ThreadPool>(threads_ - 1);
  for (int thread = 1; thread < threads; ++thread) helpers_->run([&work, thread] { work(thread); });
  work(0);
  helpers_->waitWorkComplete();
}

WorkPtr HostEngine::run(Operation operation) {
  auto work = c10::make_intrusive<QueuedWork>(gloo_->getRank(), operation.type, nullptr, operation.outputs);
  auto task = std::make_unique<GlooTask>(*this, work, operation);
  work->set_place(worker_, worker_->submit(operation.call, operation.timeout, std::move(task)));
  return work;
}

WorkPtr HostEngine::run(PipelinedOperation operation) {
  auto work = c10::make_intrusive<QueuedWork>(gloo_->getRank(), c10d::OpType::ALLREDUCE, "cgx:all_reduce",
                                              std::vector{operation.tensor});
  auto task = std::make_unique<PipelineTask>(*this, work, operation);
  work->set_place(worker_, worker_->submit(operation.call, operation.timeout, std::move(task)));
  return work;
}

WorkPtr HostEngine::run_with(int peer, Operation operation) {
  const control::Wait wait{operation.call.text, operation.timeout, 0, peer};
  monitor_->throw_if_broken(wait.text);
  Staging staging = Staging::for_gloo(std::nullopt, gloo_->getSize());
  const bool sends = operation.type == c10d::OpType::SEND;
  TypedTransfers typed(*gloo_, *monitor_, describe(sends ? operation.inputs : operation.outputs));
  WorkPtr work;
  try {
    const at::NoGradGuard no_grad;
    work = operation.issue(monitor_->checks_agreement() ? typed : *gloo_, staging);
  } catch (const c10::Error&) {
    throw;  // an argument was refused, and nothing was sent
  } catch (const std::runtime_error& error) {
    monitor_->settle(wait, message_of(error));
  }
  return c10::make_intrusive<PeerWork>(std::move(work), std::move(staging), monitor_, wait,
                                       typed.from_any_peer());
}

// This barrier exists to report, within its own timeout, the ranks that do not come. So it is not announced.
void HostEngine::monitored_barrier(const c10d::BarrierOptions& options, bool wait_all_ranks) {
  worker_->drain();
  const control::Wait wait{"monitored_barrier()", control::kNeverTimesOut};
  monitor_->throw_if_broken(wait.text);
  const control::Monitor::Watch watch(*monitor_, wait);
  try {
    gloo_->monitoredBarrier(options, wait_all_ranks);
  } catch (const std::exception&) {
    monitor_->throw_if_broken(wait.text);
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
