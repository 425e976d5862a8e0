#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "ops/control/call_order.h"
#include "ops/control/deadlocks.h"
#include "ops/control/membership.h"

namespace cgx::control {

// What the groups of one process know together. Every method is safe on any thread.
class Process {
 public:
  // Whether a group of these global ranks can still be made; if not, the cause. After an attempt has
  // `failed`, any rank that has ended is taken to explain it, as it may have served the store.
  using MemberCheck = std::function<std::optional<std::string>(const std::vector<int>& ranks, bool failed)>;

  Deadlocks& deadlocks() { return deadlocks_; }

  // The order that this group's calls join. It outlasts the group, which ranks let go of at different times.
  std::shared_ptr<CallOrder> order_for(const Membership& membership);

  // Returns whether it is the first.
  bool record_fault(const std::string& cause);
  std::string first_fault() const;

  // A deadlock is no one group's fault: each breaks when its monitor next looks.
  void break_if_deadlocked(int own_global_rank);
  std::optional<std::string> fault_of_all_groups() const;

  // The default group's monitor hears from every rank, so it answers for groups that do not exist yet.
  void set_member_check(MemberCheck check);
  std::optional<std::string> check_members(const std::vector<int>& ranks, bool failed) const;

 private:
  Deadlocks deadlocks_;

  mutable std::mutex mutex_;
  std::map<std::vector<int>, std::shared_ptr<CallOrder>> orders_;
  std::string first_fault_;
  std::optional<std::string> fault_of_all_groups_;

  mutable std::mutex member_check_mutex_;  // is taken before a monitor's, and the others after
  MemberCheck member_check_;
};

}  // namespace cgx::control
