#include "strategy/replicas/usage.h"

#include <algorithm>
#include <iterator>

namespace cgx::strategy {

Usage::Parameters Usage::fill(std::int64_t module, const Parameters& trained, const Parameters& reached,
                              const Parameters& bare) {
  if (reached.empty() && !has_run(module)) return {};
  if (!is_void_) used_.insert(reached.begin(), reached.end());
  zeroed_.insert(bare.begin(), bare.end());
  Parameters lacking = trained;
  std::erase_if(lacking, [&](std::int64_t each) { return std::ranges::binary_search(reached, each); });
  return lacking;
}

void Usage::begin_void(const Parameters& reached) {
  used_.insert(reached.begin(), reached.end());
  is_void_ = true;
}

bool Usage::has_doubts() const {
  return !std::ranges::includes(used_, zeroed_);
}

Usage::Parameters Usage::end_step(const Parameters& used_by_others) {
  used_.insert(used_by_others.begin(), used_by_others.end());
  Parameters unused;
  std::ranges::set_difference(zeroed_, used_, std::back_inserter(unused));
  used_.clear();
  zeroed_.clear();
  return unused;
}

}  // namespace cgx::strategy
