#pragma once

#include <cstdint>
#include <deque>
#include <mutex>

namespace cgx::control {

// The order of one process's calls on subgroups that have the same members.
//
// Groups are matched by the order of their creation. Ranks that create two such groups in different orders
// agree on every call within each, and still sum the wrong tensors. The only sign is that they make the very
// same call, at the same position in this order, on different groups.
class CallOrder {
 public:
  // The position of any call once there is no one order to compare.
  static constexpr std::uint64_t kUnordered = 0;

  // Returns the call's position, from 1.
  std::uint64_t record(std::uint64_t signature);

  // After a fault in one of the groups, the ranks no longer make the same calls.
  void end();

  // Whether the call at an earlier position had this signature, or is too old to tell.
  bool may_have_been(std::uint64_t position, std::uint64_t signature) const;

 private:
  static constexpr std::size_t kRemembered = 4096;

  mutable std::mutex mutex_;
  bool ended_ = false;
  std::uint64_t count_ = 0;
  std::deque<std::uint64_t> latest_;  // signatures, the newest first
};

}  // namespace cgx::control
