#include "ops/control/call_order.h"

namespace cgx::control {

std::uint64_t CallOrder::record(std::uint64_t signature) {
  const std::scoped_lock lock(mutex_);
  if (ended_ || (counts_.size() == kMostSignatures && !counts_.contains(signature))) return kUnordered;
  return ++counts_[signature];
}

void CallOrder::end() {
  const std::scoped_lock lock(mutex_);
  ended_ = true;
}

}  // namespace cgx::control
