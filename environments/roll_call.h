#pragma once

#include <string>
#include <variant>
#include <vector>

#include "base/store.h"
#include "environments/layout.h"
#include "environments/progress.h"

namespace cgx::environments {

// The roll call has no leader, so it can name any rank that is absent, rank 0 too.
//
// 1. Each process appends its report to a list and claims its rank. One that finds its rank taken,
//    or disagrees with the first to arrive, refuses for everybody at once.
// 2. The last to arrive reads the list and publishes the verdict. If the deadline comes first, whoever
//    notices publishes who is absent. Only the first verdict counts.
// 3. Each process confirms the verdict, which shows that none has died while it waited.
//
// Apart from the verdict, which everybody reads, and the list, which one process reads, a process moves a
// fixed number of bytes. Only the watchers poll: the first to arrive, the one that serves the store, and the
// one that opens the round. The others block in the store.
struct RollCallOptions {
  Deadline deadline{{}};
  Duration settle{0};                // how long a full roll stays open, for a surplus process to spoil it
  bool store_is_reused = false;      // then the call takes place in a Round, and needs rank 0 to begin
  bool serves_store = false;         // then the call returns only when the others no longer need the store
  std::vector<std::string> hosts{};  // see Launch
  std::string advice{};
};

struct RollCallResult {
  JobLayout layout;
  std::string prefix;  // of keys that no other roll call on this store has used
};

// Throws a Refusal, or StoreLost.
RollCallResult call_roll(Store& store, const Report& self, const RollCallOptions& options,
                         Progress& progress);

// What the roll call's own waits may add to a stage, before the store counts as frozen.
inline constexpr Duration kFrozenStoreMargin = std::chrono::seconds(5);

// The job's layout, or the message that refuses it.
using Verdict = std::variant<JobLayout, std::string>;

// Anybody who can reach the store can write there, so these throw a Refusal for bytes that they cannot use.
std::vector<Report> read_reports(std::string_view bytes);
JobLayout read_verdict(std::string_view bytes);  // also throws the verdict's own refusal

}  // namespace cgx::environments
