#include "ops/backend/control/process.h"

namespace cgx::control {

std::vector<std::uint64_t> Process::record(const Roster& roster, const std::string& call) {
  const std::scoped_lock lock(mutex_);
  if (!thread_) thread_ = std::this_thread::get_id();
  ordered_ = ordered_ && thread_ == std::this_thread::get_id();
  latest_call_ = call + " in " + roster.describe_group();
  std::vector<std::uint64_t> positions;
  positions.reserve(roster.size());
  for (const Roster::Member& member : roster.members) {
    if (member.global_rank >= std::ssize(counts_)) counts_.resize(member.global_rank + 1);
    positions.push_back(ordered_ ? ++counts_[member.global_rank] : kUnordered);
  }
  return positions;
}

void Process::record_fault(const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  ordered_ = false;
  if (first_fault_.empty()) first_fault_ = cause;
}

std::uint64_t Process::position(int global_rank) const {
  const std::scoped_lock lock(mutex_);
  if (!ordered_) return kUnordered;
  return global_rank < std::ssize(counts_) ? counts_[global_rank] : 0;
}

std::string Process::latest_call() const {
  const std::scoped_lock lock(mutex_);
  return latest_call_;
}

std::string Process::first_fault() const {
  const std::scoped_lock lock(mutex_);
  return first_fault_;
}

}  // namespace cgx::control
