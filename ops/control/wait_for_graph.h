#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>

#include "base/deadline.h"
#include "ops/control/fault.h"

namespace cgx::control {

// That a rank can do nothing until another one makes a call.
struct WaitEdge {
  static constexpr int kNobody = -1;
  static constexpr std::uint64_t kAnySerial = UINT64_MAX;

  std::uint64_t serial = 0;  // rises with every change
  int awaited = kNobody;     // a global rank
  std::uint64_t age_ms = 0;  // for how long the rank has confirmed it
  std::string text{};        // as in "rank 0 (node0) waits for rank 1 (node0) in barrier() in group 1 [0, 1]"
  // The serial that the awaited rank's own edge had when that rank last said that it had not made the call.
  std::uint64_t awaited_serial = kAnySerial;

  bool operator==(const WaitEdge&) const = default;
  auto fields() { return std::tie(serial, awaited, age_ms, text, awaited_serial); }
};

// Finds deadlocks: ranks that wait for each other in different groups, which no one group can see.
//
// Heartbeats carry the edges. One awaited rank for each is enough: it either comes, or is blocked too.
//
// News can be late by any amount, so a rank may seem to wait for a call that has long been made. An edge
// therefore counts only if the awaited rank denied the call during the very wait that it is in now. Then each
// wait of a cycle can end only after the next one, however slow the network is. The store gives no such proof
// of a rank that is absent from a new group, so all ranks of a cycle must also go on confirming their edges
// for a while. Every method is safe on any thread.
class WaitForGraph {
 public:
  void set_time_to_confirm(Duration time);

  // Sets or confirms this rank's edge, and must be called several times a second while that lasts.
  void wait_for(int awaited, const std::string& text, std::uint64_t awaited_serial);
  void stop_waiting();

  WaitEdge own() const;
  void hear(int global_rank, WaitEdge edge);

  // Empty unless that rank is blocked.
  std::string describe(int global_rank) const;

  // Says who waits for whom, if this rank is part of a deadlock.
  std::optional<Cause> find_deadlock(int own_global_rank);

 private:
  mutable std::mutex mutex_;
  std::uint64_t time_to_confirm_ms_ = 0;
  WaitEdge own_;
  Clock::time_point confirmed_;
  std::map<int, WaitEdge> others_;
  std::map<int, WaitEdge> suspects_;  // the cycle, as it was first seen
};

}  // namespace cgx::control
