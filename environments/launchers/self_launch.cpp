#include <unistd.h>

#include "environments/launchers/launchers.h"

namespace cgx::environments {
namespace {

// Marks the processes of a self-launch, which also inherit the variables of whatever started the first.
constexpr const char* kJob = "CGX_SELF_LAUNCH";

}  // namespace

Variables::Map self_launch_variables(const Launch& launch) {
  return {
      {kJob, std::to_string(getpid())},
      {"WORLD_SIZE", std::to_string(launch.world_size)},
      {"LOCAL_WORLD_SIZE", std::to_string(launch.local_size.value_or(1))},
      {"NODE_RANK", std::to_string(launch.node_rank.value_or(0))},
  };
}

std::optional<Clues> read_self_launch(const Variables& variables, const Request& request) {
  const auto job = variables.text(kJob);
  if (!job) return std::nullopt;
  Clues clues;
  // A script may train on several devices, destroy the group and go on to test on one.
  if (request.after_group && request.devices == 1 && request.num_nodes == 1) {
    clues.one_per_node = true;
    return clues;
  }
  clues.world_size = variables.count("WORLD_SIZE");
  clues.local_rank = variables.index("LOCAL_RANK");
  clues.local_size = variables.count("LOCAL_WORLD_SIZE");
  clues.node_rank = variables.index("NODE_RANK");
  if (!clues.world_size || !clues.local_rank || !clues.local_size || !clues.node_rank) return std::nullopt;
  clues.rank = product(*clues.local_size, *clues.node_rank) + *clues.local_rank;
  clues.num_nodes = *clues.world_size / *clues.local_size;
  // A node with one device starts nobody and has no mark, so a launch on several nodes can have no id.
  if (clues.num_nodes == 1) clues.job = "self-launch by process " + *job;
  return clues;
}

}  // namespace cgx::environments
