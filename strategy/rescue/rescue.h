#pragma once

// The decisions about a rescue: whether a run may go on from it, and which rank writes it.

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>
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

// Hosts need not share a disk, so a restarted fit goes on from the furthest rescue that any rank has found.
struct FurthestRescue {
  std::optional<int> source;  // the rank that must send it, unless all have it or none has any
  std::string warning;

  auto fields() { return std::tie(source, warning); }
};

// Each rank has the step, start and mark of its own, or what is wrong with it, or neither. Throws
// std::invalid_argument if there are only damaged ones, as to start afresh would lose that work unnoticed.
FurthestRescue furthest_rescue(const std::vector<std::vector<std::int64_t>>& orders,
                               const std::vector<std::string>& damages);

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
double seconds_to_leave(const std::vector<int>& lower_ranks, const std::vector<int>& lost_ranks);

// For a launcher that kills the survivors of a lost rank at once. Otherwise it is empty.
std::string warning_about_launcher(const std::string& launcher, std::optional<double> rescue_every);

// A sharded fit's rescue has a file for each rank of a replica. Their names are as in "8-1-17-5fe0-2x1.0":
// the step, the start, the mark, the job and the layout, which together name the rescue, and then the shard.
// The layout is shard_size and tensor_parallel_size. Files are of one moment only if all but the shard agree.
inline constexpr std::int64_t kShardsVersion = 1;

struct ShardedRescue {
  std::string name;
  std::int64_t step = 0;
  std::int64_t start = 0;
  std::int64_t mark = 0;
  std::string job;
  std::int64_t shard_size = 0;
  std::int64_t tensor_parallel_size = 0;
  std::set<std::int64_t> shards{};  // that have a file

  bool is_whole() const { return std::ssize(shards) == shard_size * tensor_parallel_size; }
};

// The newest comes first. Other files are left out.
std::vector<ShardedRescue> sharded_rescues(const std::vector<std::string>& files);

// Those that a whole rescue of this job has made needless.
std::vector<std::string> outdated_files(const std::vector<std::string>& files, const std::string& job);

// These throw std::invalid_argument.
void check_layout(const std::string& path, const ShardedRescue& rescue, std::int64_t shard_size,
                  std::int64_t tensor_parallel_size);
void check_shards_version(const std::string& path, std::int64_t version);

}  // namespace cgx::strategy
