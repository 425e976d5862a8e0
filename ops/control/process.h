#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "ops/control/call_order.h"
#include "ops/control/membership.h"
#include "ops/control/wait_for_graph.h"

namespace cgx::control {

// What the groups of one process know together. Every method is safe on any thread.
class Process {
 public:
  // Whether a group of these global ranks can still be made; if not, the cause. After an attempt has
  // `failed`, any rank that has ended is taken to explain it, as it may have served the store.
  using MemberCheck = std::function<std::optional<Cause>(const std::vector<int>& ranks, bool failed)>;

  // Whether the current thread works for another one, which waits for it meanwhile.
  using ProxyCheck = bool (*)();

  explicit Process(ProxyCheck is_proxy = [] { return false; }) : is_proxy_(is_proxy) {}

  // The caller is the thread that makes the program's calls, and a proxy counts as that thread. A process
  // with several callers has no one order of calls, and is never deadlocked: another thread may yet make a
  // call.
  void note_call();
  bool is_caller() const { return caller_ == std::this_thread::get_id() || is_proxy_(); }
  bool has_several_callers() const { return several_callers_; }

  // The order that this group's calls join. It outlasts the group, which ranks let go of at different times.
  std::shared_ptr<CallOrder> order_for(const Membership& membership);

  WaitForGraph& waits() { return waits_; }

  // Confirms that the caller is blocked until that member of the group comes, and looks for a deadlock.
  // `where` is as in "in barrier() in the default group". See WaitEdge for `awaited_serial`.
  void still_waiting(const Membership& membership, int awaited, const std::string& where,
                     std::uint64_t awaited_serial = WaitEdge::kAnySerial);

  // A deadlock is no one group's fault: each breaks when its monitor next looks.
  std::optional<Cause> deadlock() const;

  // Returns whether it is the process's first.
  bool record_fault(const std::string& group, const Cause& cause);

  // The name of each group that has broken, and why, in the order in which they broke.
  std::vector<std::pair<std::string, Cause>> faults() const;

  // The default group's monitor hears of every rank, so it answers for groups that do not exist yet.
  void set_member_check(MemberCheck check);
  std::optional<Cause> check_members(const std::vector<int>& ranks, bool failed) const;

 private:
  const ProxyCheck is_proxy_;
  std::atomic<std::thread::id> caller_;
  std::atomic<bool> several_callers_ = false;
  WaitForGraph waits_;

  mutable std::mutex mutex_;
  std::map<std::vector<int>, std::shared_ptr<CallOrder>> orders_;
  std::vector<std::pair<std::string, Cause>> faults_;
  std::optional<Cause> deadlock_;

  mutable std::mutex member_check_mutex_;  // is taken before a monitor's, and the others after
  MemberCheck member_check_;
};

}  // namespace cgx::control
