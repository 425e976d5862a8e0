#include "ops/group/gpu/nccl_engine.h"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>

#include <bit>
#include <future>
#include <numeric>
#include <thread>

#include "base/deadline.h"
#include "base/log.h"
#include "base/text.h"
#include "ops/group/gpu/gpu_work.h"

namespace cgx::group {
namespace {

constexpr std::chrono::seconds kTimeToLeaveNccl(10);

std::list<Nccl> make_communicators(const GroupContext& context, const c10::intrusive_ptr<c10d::Store>& store,
                                   c10::Device device) {
  std::list<Nccl> communicators;
  const auto add = [&](Nccl::Identity identity) {
    communicators.emplace_back(context, store, device, std::move(identity));
  };
  std::vector<int> everyone(context.membership().size());
  std::iota(everyone.begin(), everyone.end(), 0);
  add({"", everyone});

  const collective::Topology topology = context.topology();
  if (topology.is_flat() || !topology.is_even()) {
    add({"-compressed", everyone, kMostPipelineChannels});
    return communicators;
  }
  std::vector<int> partners =
      c10::fmap(topology.partners(), [](const auto& partner) { return partner.rank; });
  partners.insert(partners.begin() + topology.host(), topology.rank());
  add({"-within-host", neighbours_in(context.membership()), kMostPipelineChannels});
  add({"-between-hosts", partners, kMostPipelineChannels});
  return communicators;
}

// NCCL picks its algorithm by the collective, the op and the rough size, and connects each when it is first
// used.
std::uint64_t kind_of(const Operation& operation) {
  std::uint64_t kind = codec::mix(static_cast<int>(operation.type), operation.route.pipelined ? 1 : 0);
  std::size_t bytes = 0;
  for (const at::Tensor& tensor : operation.tensors()) bytes += tensor.nbytes();
  if (operation.op) kind = codec::mix(kind, operation.op->op_);
  return codec::mix(kind, std::bit_width(bytes) / 4);
}

}  // namespace

NcclEngine::NcclEngine(const GroupContext& context, const c10::intrusive_ptr<c10d::Store>& store,
                       HostEngine& host, c10::Device device)
    : context_(context),
      host_(host),
      device_(device),
      stream_(side_stream(device)),
      communicators_(make_communicators(context, store, device)),
      gpu_(device, GpuDevice::Needs::kStreamOrder) {}

WorkPtr NcclEngine::run(const Operation& operation) {
  const std::scoped_lock lock(launching_);
  control::Monitor& monitor = *context_.monitor;

  // The call is announced before it is launched, since a launch can block. The worker gets none of the
  // tensors, which the caller may drop at once.
  std::promise<StreamEventPtr> launched;
  const c10::intrusive_ptr<QueuedWork> confirmation = host_.run_instead(
      {.call = operation.call, .type = operation.type, .timeout = operation.timeout},
      [this, end = launched.get_future().share(), call = operation.call.text] { await(*end.get(), call); },
      true);

  bool in_step = false;
  try {
    // Connecting blocks the host until all ranks do the same, and NCCL cannot be stopped meanwhile.
    if (kinds_launched_.insert(kind_of(operation)).second) {
      const control::Wait wait{operation.call.text, operation.timeout, confirmation->call()};
      const control::Monitor::Blocking blocking(monitor, wait);
      monitor.await_agreement(wait);
    }
    const StreamEvent ready(current_stream(device_));
    const c10::StreamGuard guard(stream_);
    const at::NoGradGuard no_grad;
    ready.hold_back(stream_);
    // The allocator then keeps a dropped tensor's memory until the side stream is done with it.
    for (const at::Tensor& tensor : operation.tensors()) {
      c10::impl::VirtualGuardImpl(device_.type()).recordDataPtrOnStream(tensor.storage().data_ptr(), stream_);
    }
    in_use_ = true;
    if (operation.route.pipelined) {
      queue_pipeline(operation);
    } else {
      connect_exact(operation);
      in_step = true;  // what fails from here on is an argument
      queue_exact(operation);
    }
    const StreamEventPtr end = std::make_shared<StreamEvent>(stream_);
    WorkPtr work = c10::make_intrusive<StreamWork>(operation, end, confirmation, context_.monitor);
    launched.set_value(end);
    return work;
  } catch (const std::exception& error) {
    // The worker finds out whether all ranks have failed alike, or which is to blame.
    launched.set_exception(std::current_exception());
    try {
      wait_for(confirmation);
    } catch (const std::exception&) {
      if (!in_step) monitor.raise(message_of(error));
    }
    monitor.throw_if_broken(operation.call.text);
    throw;
  }
}

// By a collective: connecting eagerly would make torch run all sends and receives on one stream.
void NcclEngine::connect_exact(const Operation& operation) {
  if (exact_is_connected_) return;
  start_up([&] {
    Tensors zero = {at::zeros({1}, at::TensorOptions(device_).dtype(at::kInt))};
    wait_for(communicators_.front()
                 .get(operation.timeout)
                 .allreduce(zero, on_current_stream<c10d::AllreduceOptions>()));
  });
  exact_is_connected_ = true;
}

void NcclEngine::queue_exact(const Operation& operation) {
  Staging staging = Staging::for_nccl(operation.op, context_.membership().size(), operation.tensors());
  wait_for(operation.issue(communicators_.front().get(operation.timeout), staging));
  staging.finish();
}

void NcclEngine::queue_pipeline(const Operation& operation) {
  if (context_.membership().size() == 1) return;
  const auto first_own = std::next(communicators_.begin());
  if (pipeline_) {
    for (auto nccl = first_own; nccl != communicators_.end(); ++nccl) nccl->get(operation.timeout);
    return reduce_on_gpu(*pipeline_, operation);
  }
  start_up([&] {
    for (auto nccl = first_own; nccl != communicators_.end(); ++nccl) {
      // Eagerly: every rank must take part, and some may have no message in the first exchange.
      c10d::Backend& backend = nccl->get(operation.timeout);
      backend.eagerConnectSingleDevice(device_);
      transports_.emplace_back(*nccl, backend, gpu_);
    }
    const collective::Links links{&gpu_, &transports_.front(), &transports_.back()};
    pipeline_ = std::make_unique<collective::Pipeline>(context_.topology(), links,
                                                       context_.schedule(operation.route));
    reduce_on_gpu(*pipeline_, operation);  // connects the peers
  });
}

void NcclEngine::start_up(const std::function<void()>& step) const {
  try {
    step();
  } catch (const std::exception& error) {
    const std::string cause = message_of(error);
    throw std::runtime_error("NCCL could not start on " + device_.str() + ". " + advice_on(cause) +
                             ". The cause: " + cause);
  }
}

void NcclEngine::await(const StreamEvent& end, const std::string& call) const {
  end.await([&] {
    context_.monitor->throw_if_broken(call);
    for (const Nccl& nccl : communicators_) nccl.check();
  });
}

WorkPtr NcclEngine::transfer(const std::vector<Operation>& transfers, bool as_one_group) {
  const std::scoped_lock lock(launching_);
  control::Monitor& monitor = *context_.monitor;
  const Operation& first = transfers[0];
  const control::Wait wait{first.call.text, first.timeout, 0, first.peer};
  monitor.throw_if_broken(wait.text);
  const auto watches = std::make_shared<std::list<control::Monitor::Watch>>();
  for (const Operation& each : transfers) {
    watches->emplace_back(monitor, control::Wait{each.call.text, each.timeout, 0, each.peer});
  }

  WorkPtr work;
  try {
    const c10::DeviceGuard guard(device_);
    const at::NoGradGuard no_grad;
    in_use_ = true;
    c10d::Backend& nccl = communicators_.front().get(first.timeout);
    Staging views = Staging::for_nccl({}, 1, {});
    const auto issue_all = [&] {
      for (const Operation& each : transfers) each.issue(nccl, views);
    };
    work = as_one_group ? in_one_group(nccl, issue_all) : first.issue(nccl, views);
  } catch (const std::exception& error) {
    monitor.settle(wait, message_of(error));
    throw;
  }
  watchers_.run([this, work, wait, watches] { watch(*work, wait); });
  return work;
}

// No other thread waits for a send or a receive, so a dead peer would otherwise go unnoticed.
void NcclEngine::watch(c10d::Work& work, const control::Wait& wait) const {
  const auto has_ended = [&] {
    bool ended = context_.monitor->is_broken();
    communicators_.front().check();
    driver_for(device_.type()).beside_captures([&] { ended = ended || work.isCompleted(); });
    return ended;
  };
  try {
    try {
      const c10::DeviceGuard guard(device_);
      poll_until(Deadline(Duration::max()), has_ended, {.longest = Duration(5)});
      if (!context_.monitor->is_broken() && work.exception()) std::rethrow_exception(work.exception());
    } catch (const std::exception& error) {
      context_.monitor->settle(wait, message_of(error));
    }
  } catch (const control::Fault&) {
    return;  // the group is broken, and the program's next call says why
  }
}

void NcclEngine::abort() noexcept {
  // The program may be waiting for the GPU and make no further call, so this is its only notice.
  try {
    if (in_use_) context_.monitor->throw_if_broken("the work on " + device_.str());
  } catch (const std::exception& fault) {
    log_line(std::string("aborting NCCL; results that were pending are not valid. ") + fault.what());
  }
  // An abort frees the communicator, so NCCL forbids it while any thread is inside one of its calls.
  const std::unique_lock lock(launching_, kTimeToLeaveNccl);
  if (!lock) {
    log_line(
        "ending the process for that reason: a call is blocked inside NCCL, which cannot be stopped there");
    std::_Exit(1);
  }
  // At the same time, as each waits for the others' kernels.
  std::list<std::jthread> threads;
  for (Nccl& nccl : communicators_) threads.emplace_back(&Nccl::abort, &nccl);
}

void NcclEngine::close() noexcept {
  for (auto nccl = communicators_.rbegin(); nccl != communicators_.rend(); ++nccl) nccl->close();
}

}  // namespace cgx::group
