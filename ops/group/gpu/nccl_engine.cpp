#include "ops/group/gpu/nccl_engine.h"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>

#include <future>
#include <thread>

#include "base/log.h"
#include "ops/group/gpu/gpu_work.h"
#include "ops/group/gpu/nccl_transport.h"
#include "ops/group/worker.h"

namespace cgx::group {

NcclEngine::NcclEngine(const GroupContext& context, const c10::intrusive_ptr<c10d::Store>& store,
                       HostEngine& host, c10::Device device)
    : context_(context),
      host_(host),
      device_(device),
      stream_(side_stream(device)),
      exact_(context, store, device, ""),
      compressed_(context, store, device, "-compressed"),
      transfers_(*context.monitor, exact_, device),
      gpu_(device, GpuDevice::Needs::kStreamOrder) {}

WorkPtr NcclEngine::run(const Operation& operation) {
  if (operation.route.pipelined) return run_pipeline(operation);
  const std::scoped_lock lock(launching_);
  Steps steps{.connect = {}, .queue = {}, .can_fail_cleanly = true};
  if (!exact_is_connected_) {
    // By a collective: connecting eagerly would make torch run all sends and receives on one stream.
    steps.connect = [&] {
      std::vector<at::Tensor> zero = {at::zeros({1}, at::TensorOptions(device_).dtype(at::kInt))};
      c10d::AllreduceOptions options;
      options.asyncOp = false;
      if (const WorkPtr work = exact_.get(operation.timeout).allreduce(zero, options)) work->wait();
      exact_is_connected_ = true;
    };
  }
  steps.queue = [&] {
    Staging staging =
        Staging::for_nccl(operation.op, context_.monitor->membership().size(), operation.tensors());
    if (const WorkPtr work = operation.issue(exact_.get(operation.timeout), staging)) work->wait();
    staging.finish();
  };
  return launch(operation, steps);
}

WorkPtr NcclEngine::run_pipeline(const Operation& operation) {
  const std::scoped_lock lock(launching_);
  const bool alone = context_.monitor->membership().size() == 1;
  Steps steps;
  if (!pipeline_ && !alone) {
    // Eagerly: every rank must take part, and some may have no message in the first exchange.
    steps.connect = [&] {
      c10d::Backend& nccl = compressed_.get(operation.timeout);
      nccl.eagerConnectSingleDevice(device_);
      transport_ = std::make_unique<NcclTransport>(nccl, gpu_);
      pipeline_ = std::make_unique<collective::Pipeline>(
          context_.topology(), collective::Links{&gpu_, transport_.get(), transport_.get()},
          context_.schedule(operation.route));
    };
  }
  steps.queue = [&] {
    if (alone) return;
    compressed_.get(operation.timeout);
    reduce_on_gpu(*pipeline_, operation);
  };
  return launch(operation, steps);
}

WorkPtr NcclEngine::launch(const Operation& operation, const Steps& steps) {
  control::Monitor& monitor = *context_.monitor;
  // The worker must not keep the tensors, which the caller may drop at once.
  const Operation stand_in{.call = operation.call, .type = operation.type, .timeout = operation.timeout};
  // NCCL cannot be stopped while it connects, so the ranks first see that they are all here.
  if (steps.connect)
    host_
        .run_instead(
            stand_in, [] {}, true)
        ->wait(kNoTimeout);

  // The call is announced before it is launched, since a launch can block.
  std::promise<StreamEventPtr> launched;
  const WorkPtr confirmation = host_.run_instead(
      stand_in,
      [this, end = launched.get_future().share(), call = operation.call.text] { await(*end.get(), call); },
      true);
  bool in_step = false;
  try {
    const StreamEvent ready(current_stream(device_));
    const c10::StreamGuard guard(stream_);
    const at::NoGradGuard no_grad;
    ready.hold_back(stream_);
    lend_to_side_stream(operation);
    in_use_ = true;
    if (steps.connect) connect(steps.connect);
    in_step = steps.can_fail_cleanly;
    steps.queue();
    const StreamEventPtr end = std::make_shared<StreamEvent>(stream_);
    WorkPtr work = c10::make_intrusive<StreamWork>(operation, end, confirmation, context_.monitor);
    launched.set_value(end);
    return work;
  } catch (const std::exception& error) {
    // The worker finds out whether all ranks have failed alike, or which is to blame.
    launched.set_exception(std::current_exception());
    try {
      confirmation->wait();
    } catch (const std::exception&) {
      if (!in_step) monitor.raise(message_of(error));
    }
    monitor.throw_if_broken(operation.call.text);
    throw;
  }
}

// The caller may drop a tensor at once. The allocator then keeps its memory until the stream is done with it.
void NcclEngine::lend_to_side_stream(const Operation& operation) const {
  const c10::impl::VirtualGuardImpl streams(device_.type());
  for (const at::Tensor& tensor : operation.tensors()) {
    streams.recordDataPtrOnStream(tensor.storage().data_ptr(), stream_);
  }
}

void NcclEngine::connect(const std::function<void()>& step) const {
  try {
    step();
  } catch (const std::exception& error) {
    throw std::runtime_error("NCCL could not start on " + device_.str() +
                             ". It needs a GPU for each rank; to let ranks share one, set CGX_SHARE_GPU=1. " +
                             message_of(error));
  }
}

void NcclEngine::await(const StreamEvent& end, const std::string& call) const {
  end.await([&] {
    context_.monitor->throw_if_broken(call);
    exact_.check();
    compressed_.check();
  });
}

WorkPtr NcclEngine::transfer(const std::vector<Operation>& transfers, bool as_one_group) {
  const std::scoped_lock lock(launching_);
  control::Monitor& monitor = *context_.monitor;
  const Operation& first = transfers[0];
  monitor.throw_if_broken(first.call.text);
  TransferWatch::Batch batch{{}, {first.call.text, first.timeout, 0, transfers[0].peer}, {}};
  for (const Operation& operation : transfers) {
    batch.watches.emplace_back(monitor,
                               control::Wait{operation.call.text, operation.timeout, 0, operation.peer});
  }
  try {
    const c10::DeviceGuard guard(device_);
    const at::NoGradGuard no_grad;
    in_use_ = true;
    c10d::Backend& nccl = exact_.get(first.timeout);
    Staging views = Staging::for_nccl({}, 1, {});
    const auto issue = [&] {
      for (const Operation& operation : transfers) batch.work = operation.issue(nccl, views);
    };
    if (as_one_group) {
      batch.work = in_one_group(nccl, issue);
    } else {
      issue();
    }
  } catch (const std::exception& error) {
    monitor.settle(batch.first, message_of(error));
    throw;
  }
  WorkPtr work = batch.work;
  transfers_.add(std::move(batch));
  return work;
}

void NcclEngine::abort() noexcept {
  // The program may be waiting for the GPU and make no further call, so this is its only notice.
  try {
    if (in_use_) context_.monitor->throw_if_broken("the work on " + device_.str());
  } catch (const std::exception& fault) {
    log_line(std::string("aborting NCCL; results that were pending are not valid. ") + fault.what());
  }
  // A launch that is under way gets time to end. If it does not, NCCL is blocking it until this abort.
  const std::unique_lock lock(launching_, std::chrono::seconds(1));
  // At the same time, as each waits for the other's kernels.
  const std::jthread other([this] { compressed_.abort(); });
  exact_.abort();
}

void NcclEngine::close() noexcept {
  compressed_.close();
  exact_.close();
}

}  // namespace cgx::group
