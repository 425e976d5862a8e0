#pragma once

#include <cstdint>
#include <limits>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "ops/backend/control/roster.h"

namespace cgx::control {

// The order of one process's calls across all its groups.
//
// Groups are named by the order of their creation. Ranks that create two groups in different orders agree on
// every call within each, and still sum the wrong tensors; the only sign is that they use the groups in
// different orders. So a call's position, for a peer, counts the calls on all the groups shared with it.
class Process {
 public:
  // The position of any call once there is no one order to compare: after a call from a second thread, or
  // after a fault.
  static constexpr std::uint64_t kUnordered = std::numeric_limits<std::uint64_t>::max();

  // Returns the call's position for each member.
  std::vector<std::uint64_t> record(const Roster& roster, const std::string& call);
  void record_fault(const std::string& cause);

  // Of the latest call shared with that rank.
  std::uint64_t position(int global_rank) const;
  std::string latest_call() const;
  std::string first_fault() const;

 private:
  mutable std::mutex mutex_;
  std::optional<std::thread::id> thread_;
  bool ordered_ = true;
  std::vector<std::uint64_t> counts_;  // by global rank
  std::string latest_call_;
  std::string first_fault_;
};

}  // namespace cgx::control
