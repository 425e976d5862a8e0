#include "ops/control/call_order.h"

namespace cgx::control {

std::uint64_t CallOrder::record(std::uint64_t signature) {
  const std::scoped_lock lock(mutex_);
  if (ended_) return kUnordered;
  latest_.push_front(signature);
  if (latest_.size() > kRemembered) latest_.pop_back();
  return ++count_;
}

void CallOrder::end() {
  const std::scoped_lock lock(mutex_);
  ended_ = true;
}

bool CallOrder::may_have_been(std::uint64_t position, std::uint64_t signature) const {
  const std::scoped_lock lock(mutex_);
  const std::uint64_t calls_ago = count_ - position;
  return calls_ago >= latest_.size() || latest_[calls_ago] == signature;
}

}  // namespace cgx::control
