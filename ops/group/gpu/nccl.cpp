#include "ops/group/gpu/nccl.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "base/log.h"
#include "ops/group/worker.h"

namespace cgx::group {
namespace {

// torch's watchdog gives up this much later than the monitor, which can say who is late.
constexpr std::chrono::minutes kWatchdogDelay(1);

}  // namespace

c10d::Backend& Nccl::get(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  if (!backend_ && !ended_) {
    lock.unlock();
    c10::intrusive_ptr<c10d::Backend> made = make(timeout + kWatchdogDelay);
    lock.lock();
    backend_ = std::move(made);
    if (ended_) backend_->abort();
  }
  TORCH_CHECK(!ended_, "NCCL has been stopped");
  backend_->setTimeout(timeout + kWatchdogDelay);
  return *backend_;
}

// Only Python can construct the backend. It returns it inside a process group, as an op cannot return one.
c10::intrusive_ptr<c10d::Backend> Nccl::make(std::chrono::milliseconds timeout) const {
  const control::Membership& membership = context_.monitor->membership();
  const auto carrier = c10::make_intrusive<c10d::ProcessGroup>(
      c10::make_intrusive<c10d::PrefixStore>(context_.nonce + "/nccl" + purpose_, store_), membership.rank,
      membership.size());
  carrier->setBoundDeviceId(device_);  // or torch guesses one from the rank
  const std::vector<std::int64_t> ranks =
      c10::fmap(membership.members, [](const auto& member) { return std::int64_t{member.global_rank}; });
  torch::jit::Stack arguments = {carrier, membership.name + purpose_, ranks, std::int64_t{timeout.count()}};
  c10::Dispatcher::singleton().findSchemaOrThrow("cgx::_add_nccl", "").callBoxed(arguments);
  return carrier->getBackend(device_.type());
}

void Nccl::check() const {
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK(!backend_ || ended_ || backend_->getError() == c10d::ErrorType::SUCCESS,
              "NCCL reported an error. See torch's log above, or run with NCCL_DEBUG=WARN");
}

void Nccl::end(void (c10d::Backend::*how)()) noexcept {
  std::unique_lock lock(mutex_);
  if (std::exchange(ended_, true) || !backend_) return;
  lock.unlock();
  try {
    const c10::DeviceGuard guard(device_);
    (*backend_.*how)();
  } catch (const std::exception& error) {
    log_line("warning: NCCL did not stop cleanly: " + message_of(error));
  }
}

}  // namespace cgx::group
