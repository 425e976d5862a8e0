#include "ops/control/wait_for_graph.h"

#include <algorithm>
#include <tuple>

namespace cgx::control {

void WaitForGraph::set_time_to_confirm(Duration time) {
  const std::scoped_lock lock(mutex_);
  time_to_confirm_ms_ = time.count();
}

void WaitForGraph::wait_for(int awaited, const std::string& text, std::uint64_t awaited_serial) {
  constexpr Duration kLongestStep(200);  // a longer gap is time in which this process was suspended
  const std::scoped_lock lock(mutex_);
  const Clock::time_point now = Clock::now();
  if (own_.awaited == awaited && own_.text == text) {
    own_.age_ms += std::min(std::chrono::round<Duration>(now - confirmed_), kLongestStep).count();
  } else {
    own_ = {own_.serial + 1, awaited, 0, text};
  }
  own_.awaited_serial = awaited_serial;
  confirmed_ = now;
}

void WaitForGraph::stop_waiting() {
  const std::scoped_lock lock(mutex_);
  if (own_.awaited != WaitEdge::kNobody) own_ = {own_.serial + 1};
}

WaitEdge WaitForGraph::own() const {
  const std::scoped_lock lock(mutex_);
  return own_;
}

// The same news comes through every shared group, and not in order.
void WaitForGraph::hear(int global_rank, WaitEdge edge) {
  const std::scoped_lock lock(mutex_);
  WaitEdge& known = others_[global_rank];
  if (std::tie(edge.serial, edge.age_ms) > std::tie(known.serial, known.age_ms)) {
    known = std::move(edge);
  }
}

std::string WaitForGraph::describe(int global_rank) const {
  const std::scoped_lock lock(mutex_);
  const auto entry = others_.find(global_rank);
  return entry == others_.end() ? "" : entry->second.text;
}

std::optional<Cause> WaitForGraph::find_deadlock(int own_global_rank) {
  const std::scoped_lock lock(mutex_);
  std::map<int, WaitEdge> cycle = {{own_global_rank, own_}};
  for (int rank = own_.awaited; rank != own_global_rank;) {
    const auto next = others_.find(rank);
    if (next == others_.end() || !cycle.insert(*next).second) return std::nullopt;
    rank = next->second.awaited;
  }
  for (const auto& [rank, edge] : cycle) {
    const bool is_proven = edge.awaited_serial == cycle.at(edge.awaited).serial;
    if (!is_proven && edge.awaited_serial != WaitEdge::kAnySerial) return std::nullopt;
  }
  const auto unchanged = [](const auto& now, const auto& then) {
    return now.first == then.first && now.second.serial == then.second.serial;
  };
  if (!std::ranges::equal(cycle, suspects_, unchanged)) suspects_ = cycle;

  std::string message = "the ranks wait for each other:";
  for (const auto& [rank, edge] : cycle) {
    if (edge.age_ms - suspects_[rank].age_ms < time_to_confirm_ms_) return std::nullopt;
    message += "\n  " + edge.text;
  }
  return Cause{FaultKind::kDeadlock,
               message + "\nEvery rank must create its groups, and wait on them, in the same order"};
}

}  // namespace cgx::control
