#include "ops/control/process.h"

namespace cgx::control {

std::shared_ptr<CallOrder> Process::order_for(const Membership& membership) {
  // The default group is always made first, so it cannot be taken for another.
  if (membership.is_default) return std::make_shared<CallOrder>();
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<CallOrder>& order = orders_[membership.global_ranks()];
  if (!order) order = std::make_shared<CallOrder>();
  return order;
}

bool Process::record_fault(const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  if (!first_fault_.empty()) return false;
  first_fault_ = cause;
  return true;
}

std::string Process::first_fault() const {
  const std::scoped_lock lock(mutex_);
  return first_fault_;
}

void Process::break_if_deadlocked(int own_global_rank) {
  const std::optional<std::string> deadlock = deadlocks_.find(own_global_rank);
  const std::scoped_lock lock(mutex_);
  if (!fault_of_all_groups_) fault_of_all_groups_ = deadlock;
}

std::optional<std::string> Process::fault_of_all_groups() const {
  const std::scoped_lock lock(mutex_);
  return fault_of_all_groups_;
}

void Process::set_member_check(MemberCheck check) {
  const std::scoped_lock lock(member_check_mutex_);
  member_check_ = std::move(check);
}

std::optional<std::string> Process::check_members(const std::vector<int>& ranks, bool failed) const {
  if (std::optional<std::string> cause = fault_of_all_groups()) return cause;
  const std::scoped_lock lock(member_check_mutex_);
  return member_check_ ? member_check_(ranks, failed) : std::nullopt;
}

}  // namespace cgx::control
