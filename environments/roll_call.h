#pragma once

#include <functional>
#include <string>
#include <vector>

#include "environments/layout.h"
#include "environments/store.h"

namespace cgx::environments {

// The roll call has no leader, so it can name any rank that is absent, rank 0 too.
//
// 1. Each process appends itself to the list of members and claims its rank. One that finds its rank taken,
//    or disagrees with the first to arrive, refuses for everybody at once.
// 2. The last to arrive reads the list and publishes the verdict. If the deadline comes first, whoever
//    notices publishes who is absent. Only the first verdict counts.
// 3. Each process confirms the verdict, which shows that none has died while it waited.
//
// Apart from the verdict, which everybody reads, and the list, which one process reads, a process moves a
// fixed number of bytes. Only the watchers poll: the first to arrive and the one that serves the store or
// keeps the door.
//
// A store that outlives a roll call, as torchrun's does across restarts, still holds the keys of earlier
// ones. There rank 0 opens a fresh round and keeps a door: a process takes a ticket, and believes the round
// that the door names only once the door has seen that ticket, which no dead rank 0 can have done.
struct RollCallOptions {
  Clock::time_point deadline;
  Duration timeout{0};  // what the deadline was made from, for messages
  Duration settle{0};   // how long a full roll stays open, for a surplus process to spoil it
  bool store_is_reused = false;
  bool serves_store = false;  // then the call returns only when the others no longer need the store
  std::vector<std::string> hosts;
  std::string advice;
  std::function<void(const std::string&)> log;
  std::function<void(Duration)> sleep;   // may throw, to abandon the call
  std::function<void(Duration)> expect;  // announces how long the next stage may take
};

struct Roll {
  Layout layout;
  std::string prefix;  // of keys that no other roll call on this store has used
};

// Throws a Refusal, or StoreLost.
Roll call_roll(Store& store, const Member& self, const RollCallOptions& options);

// Paces the lines that report a long wait.
class Reminder {
 public:
  // True after 5 s, and then at growing intervals of up to a minute.
  bool is_due();

 private:
  std::chrono::seconds interval_{5};
  Clock::time_point next_ = Clock::now() + interval_;
};

// As in "600 s".
std::string describe(Duration duration);

}  // namespace cgx::environments
