#include "ops/control/deadlocks.h"

#include <algorithm>
#include <tuple>

namespace cgx::control {

void Deadlocks::set_patience(std::chrono::milliseconds patience) {
  const std::scoped_lock lock(mutex_);
  patience_ms_ = patience.count();
}

void Deadlocks::note_caller() {
  const std::scoped_lock lock(mutex_);
  if (!caller_) caller_ = std::this_thread::get_id();
  several_callers_ = several_callers_ || caller_ != std::this_thread::get_id();
}

void Deadlocks::stand_still(std::thread::id thread, int awaited, const std::string& text,
                            std::chrono::milliseconds elapsed) {
  std::unique_lock lock(mutex_);
  if (caller_ != thread) return;
  lock.unlock();
  stand_still(awaited, text, elapsed);
}

void Deadlocks::stand_still(int awaited, const std::string& text, std::chrono::milliseconds elapsed) {
  const std::scoped_lock lock(mutex_);
  if (several_callers_) {
    own_ = {own_.serial + 1};
  } else if (own_.awaited == awaited && own_.text == text) {
    own_.age_ms += elapsed.count();
  } else {
    own_ = {own_.serial + 1, awaited, 0, text};
  }
}

void Deadlocks::move_on() {
  const std::scoped_lock lock(mutex_);
  if (own_.awaited != Standstill::kNobody) own_ = {own_.serial + 1};
}

Standstill Deadlocks::own() const {
  const std::scoped_lock lock(mutex_);
  return own_;
}

// The same news comes through every shared group, and not in order.
void Deadlocks::hear(int global_rank, Standstill standstill) {
  const std::scoped_lock lock(mutex_);
  Standstill& known = others_[global_rank];
  if (std::tie(standstill.serial, standstill.age_ms) > std::tie(known.serial, known.age_ms)) {
    known = std::move(standstill);
  }
}

std::string Deadlocks::describe(int global_rank) const {
  const std::scoped_lock lock(mutex_);
  const auto entry = others_.find(global_rank);
  return entry == others_.end() ? "" : entry->second.text;
}

std::optional<std::string> Deadlocks::find(int own_global_rank) {
  const std::scoped_lock lock(mutex_);
  std::map<std::int64_t, Standstill> cycle = {{own_global_rank, own_}};
  for (std::int64_t rank = own_.awaited; rank != own_global_rank;) {
    const auto next = others_.find(rank);
    if (next == others_.end() || !cycle.insert(*next).second) return std::nullopt;
    rank = next->second.awaited;
  }
  const auto unchanged = [](const auto& now, const auto& then) {
    return now.first == then.first && now.second.serial == then.second.serial;
  };
  if (!std::ranges::equal(cycle, suspects_, unchanged)) suspects_ = cycle;

  std::string message = "the ranks wait for each other:";
  for (const auto& [rank, standstill] : cycle) {
    if (standstill.age_ms - suspects_[rank].age_ms < patience_ms_) return std::nullopt;
    message += "\n  " + standstill.text;
  }
  return message + "\nEvery rank must create its groups, and wait on them, in the same order";
}

}  // namespace cgx::control
