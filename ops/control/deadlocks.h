#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

namespace cgx::control {

// That a rank can do nothing until another one makes a call.
struct Standstill {
  static constexpr std::int64_t kNobody = -1;

  std::uint64_t serial = 0;        // rises with every change
  std::int64_t awaited = kNobody;  // a global rank
  std::uint64_t age_ms = 0;        // for how long the rank has seen it last
  std::string text{};              // as in "rank 0 (node0) waits in barrier() in group 1 [0, 1] for ..."
};

// Finds ranks that wait for each other in different groups, which no one group can see.
//
// Heartbeats carry each rank's standstill. One awaited rank for each is enough: it either comes, or stands
// still too. Reports are out of date when they arrive, so a cycle counts only once all the ranks in it have
// gone on confirming theirs for a while. Every method is safe on any thread.
class Deadlocks {
 public:
  void set_patience(std::chrono::milliseconds patience);

  // A process that makes calls from several threads never stands still: another thread may yet make one.
  void note_caller();

  // Confirms that `thread` has waited for `awaited` for `elapsed` more.
  void stand_still(std::thread::id thread, int awaited, const std::string& text,
                   std::chrono::milliseconds elapsed);
  // The same, for whichever thread makes the calls.
  void stand_still(int awaited, const std::string& text, std::chrono::milliseconds elapsed);
  void move_on();

  Standstill own() const;
  void hear(int global_rank, Standstill standstill);
  // Empty unless that rank stands still.
  std::string describe(int global_rank) const;

  // Returns who waits for whom, if this rank is part of a deadlock.
  std::optional<std::string> find(int own_global_rank);

 private:
  mutable std::mutex mutex_;
  std::uint64_t patience_ms_ = 0;
  std::optional<std::thread::id> caller_;
  bool several_callers_ = false;
  Standstill own_;
  std::map<std::int64_t, Standstill> others_;
  std::map<std::int64_t, Standstill> suspects_;  // the cycle, as it was first seen
};

}  // namespace cgx::control
