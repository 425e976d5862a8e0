#pragma once

#include <cstdint>
#include <mutex>
#include <unordered_map>

namespace cgx::control {

// The order of one process's calls on subgroups that have the same members.
//
// Groups are matched by the order of their creation. Ranks that create two such groups in different orders
// agree on every call within each, and still sum the wrong tensors. The only sign is that the very same call
// is the first of its kind for one rank, say, and the second for another.
class CallOrder {
 public:
  // The turn of any call for which there is no one order to compare.
  static constexpr std::uint64_t kUnordered = 0;

  // Returns the call's turn: how many of this signature there have been, with it.
  std::uint64_t record(std::uint64_t signature);

  // After another fault in one of the groups, the ranks no longer make the same calls.
  void end();

 private:
  static constexpr std::size_t kMostSignatures = 1 << 14;

  std::mutex mutex_;
  bool ended_ = false;
  std::unordered_map<std::uint64_t, std::uint64_t> counts_;
};

}  // namespace cgx::control
