#include "ops/control/call_order.h"

namespace cgx::control {

std::uint64_t CallOrder::record(const std::string& call) {
  const std::scoped_lock lock(mutex_);
  if (!thread_) thread_ = std::this_thread::get_id();
  ended_ = ended_ || thread_ != std::this_thread::get_id();
  if (ended_) return kUnordered;
  latest_.push_front(std::hash<std::string>()(call));
  if (latest_.size() > kRemembered) latest_.pop_back();
  return ++count_;
}

void CallOrder::end() {
  const std::scoped_lock lock(mutex_);
  ended_ = true;
}

bool CallOrder::may_have_been(std::uint64_t position, const std::string& call) const {
  const std::scoped_lock lock(mutex_);
  const std::uint64_t calls_ago = count_ - position;
  return calls_ago >= latest_.size() || latest_[calls_ago] == std::hash<std::string>()(call);
}

}  // namespace cgx::control
