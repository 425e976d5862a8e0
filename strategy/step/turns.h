#pragma once

#include <algorithm>
#include <cstdint>
#include <set>
#include <vector>

namespace cgx::strategy {

// Finds the ends of one model's steps in a program that has its own loop. A step ends when all of the model's
// optimizers have had their turn, or one has its second.
class Turns {
 public:
  // `optimizer` has stepped, and `own` are those that update the model. Returns whether a step has ended.
  bool count(std::int64_t optimizer, const std::vector<std::int64_t>& own) {
    if (std::ranges::count(own, optimizer) == 0) return false;
    const bool is_second = !taken_.insert(optimizer).second;
    const bool has_ended =
        is_second || std::ranges::all_of(own, [&](std::int64_t each) { return taken_.contains(each); });
    if (has_ended) taken_.clear();
    return has_ended;
  }

 private:
  std::set<std::int64_t> taken_;
};

}  // namespace cgx::strategy
