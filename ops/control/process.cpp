#include "ops/control/process.h"

namespace cgx::control {

void Process::note_call() {
  if (is_caller()) return;
  std::thread::id nobody;
  if (!caller_.compare_exchange_strong(nobody, std::this_thread::get_id())) several_callers_ = true;
}

std::shared_ptr<CallOrder> Process::order_for(const Membership& membership) {
  // The default group is always made first, so it cannot be taken for another.
  if (membership.is_default) return std::make_shared<CallOrder>();
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<CallOrder>& order = orders_[membership.global_ranks()];
  if (!order) order = std::make_shared<CallOrder>();
  return order;
}

void Process::still_waiting(const Membership& membership, int awaited, const std::string& where,
                            std::uint64_t awaited_serial) {
  if (has_several_callers()) return waits_.stop_waiting();
  waits_.wait_for(
      membership.members[awaited].global_rank,
      membership.describe(membership.rank) + " waits for " + membership.describe(awaited) + " " + where,
      awaited_serial);
  const std::optional<Cause> found = waits_.find_deadlock(membership.members[membership.rank].global_rank);
  const std::scoped_lock lock(mutex_);
  if (!deadlock_) deadlock_ = found;
}

std::optional<Cause> Process::deadlock() const {
  const std::scoped_lock lock(mutex_);
  return deadlock_;
}

bool Process::record_fault(const std::string& group, const Cause& cause) {
  const std::scoped_lock lock(mutex_);
  faults_.emplace_back(group, cause);
  return faults_.size() == 1;
}

std::vector<std::pair<std::string, Cause>> Process::faults() const {
  const std::scoped_lock lock(mutex_);
  return faults_;
}

void Process::set_member_check(MemberCheck check) {
  const std::scoped_lock lock(member_check_mutex_);
  member_check_ = std::move(check);
}

std::optional<Cause> Process::check_members(const std::vector<int>& ranks, bool failed) const {
  if (std::optional<Cause> cause = deadlock()) return cause;
  const std::scoped_lock lock(member_check_mutex_);
  return member_check_ ? member_check_(ranks, failed) : std::nullopt;
}

}  // namespace cgx::control
