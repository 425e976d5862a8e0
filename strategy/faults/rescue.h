#pragma once

// The decisions about a rescue: whether a run may go on from it, and which rank writes it.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace cgx::strategy {

inline constexpr std::int64_t kRescueVersion = 2;

// What a run is like, as in {"global_batch_size", "64"}, and on how many ranks.
struct RunTraits {
  std::map<std::string, std::string> traits;
  std::int64_t ranks = 1;
};

// Throws std::invalid_argument, which lists what differs.
void check_rescue(const std::string& path, std::int64_t version, const RunTraits& saved,
                  const RunTraits& own);

// A rescue of this job, as a rank has it in memory or as a file holds it.
struct RescueLabel {
  std::int64_t rank = 0;
  std::int64_t step = 0;
  std::int64_t mark = 0;  // counts the moments to which the fit could be rolled back
  bool is_last = false;   // written as the fit ended
};

// The lowest rank's rescue is preferred, as a program may save some of its state on rank 0 alone.
bool should_replace(const std::optional<RescueLabel>& held, const RescueLabel& own);

// After a fault the ranks cannot ask each other. So a rank leaves some seconds to each lower one that shares
// its directory and is not known to be lost.
double seconds_to_leave(const std::vector<std::int64_t>& lower_ranks, const std::vector<int>& lost_ranks);

// For a launcher that kills the survivors of a lost rank at once. Otherwise it is empty.
std::string warning_about_launcher(const std::string& launcher, std::optional<double> rescue_every);

}  // namespace cgx::strategy
