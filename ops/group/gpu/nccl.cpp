#include "ops/group/gpu/nccl.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <algorithm>
#include <array>

#include "base/log.h"
#include "base/text.h"

namespace cgx::group {
namespace {

// torch's watchdog gives up this much later than the monitor, which can say who is late.
constexpr std::chrono::minutes kWatchdogDelay(1);

}  // namespace

int Nccl::rank_of(int member) const {
  return static_cast<int>(std::ranges::find(identity_.members, member) - identity_.members.begin());
}

c10d::Backend& Nccl::get(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  if (!backend_ && !ended_) {
    lock.unlock();
    c10::intrusive_ptr<c10d::Backend> made =
        make(versions::kTimeoutsCanChange ? timeout + kWatchdogDelay : control::kNeverTimesOut);
    lock.lock();
    backend_ = std::move(made);
    if (ended_) backend_->abort();
  }
  TORCH_CHECK(!ended_, "NCCL has been stopped");
  versions::set_timeout(*backend_, timeout + kWatchdogDelay);
  return *backend_;
}

// Only Python can construct the backend. It returns it inside a process group, as an op cannot return one.
c10::intrusive_ptr<c10d::Backend> Nccl::make(std::chrono::milliseconds timeout) const {
  const control::Membership& membership = context_.membership();
  const std::vector<int>& members = identity_.members;
  const std::string name = membership.name + identity_.purpose;
  const std::string prefix = concat(context_.nonce, "/nccl/", name, "/", members[0]);
  const auto store = c10::make_intrusive<c10d::PrefixStore>(prefix, store_);
  const auto carrier =
      c10::make_intrusive<c10d::ProcessGroup>(store, rank_of(membership.rank), members.size());
  carrier->setBoundDeviceId(device_);  // or torch guesses one from the rank
  const std::vector<std::int64_t> ranks =
      c10::fmap(members, [&](int member) { return std::int64_t{membership.members[member].global_rank}; });
  torch::jit::Stack arguments = {
      carrier, name, prefix, ranks, std::int64_t{timeout.count()}, identity_.most_channels};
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

// NCCL's error codes are too coarse for this, so its words decide.
std::string advice_on(const std::string& nccl_error) {
  struct Advice {
    std::vector<std::string_view> signs;
    const char* text;
  };
  const std::array<Advice, 6> table = {{
      {{"Duplicate GPU", "Multiple Ranks"},
       "It needs a GPU for each rank; to let ranks share one, set CGX_SHARE_GPU=1"},
      {{"out of memory", "Failed to CUDA"},
       "The GPU has no memory left for it. Look for other processes on the GPU, or use a smaller model"},
      {{"invalid device ordinal", "peer access"},
       "The ranks of this host cannot reach each other's GPUs. Let each see them all (`srun "
       "--gpu-bind=none`), or set NCCL_P2P_DISABLE=1"},
      {{"shared memory", "/dev/shm"},
       "/dev/shm is too small or not shared. With Docker, pass --shm-size=1g or --ipc=host"},
      {{"socket interface", "Connect", "connect to"},
       "Set NCCL_SOCKET_IFNAME to the interface that connects the hosts, and check the firewall"},
      {{"driver version"},
       "The GPU's driver is too old for this torch. Update it, or install a torch for an older CUDA"},
  }};
  for (const auto& [signs, text] : table) {
    if (std::ranges::any_of(signs, [&](auto sign) { return nccl_error.find(sign) != std::string::npos; }))
      return text;
  }
  return "Run with NCCL_DEBUG=INFO to see more";
}

}  // namespace cgx::group
