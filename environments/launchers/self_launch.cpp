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

std::optional<LauncherInfo> read_self_launch(const Variables& variables, const Request& request) {
  const auto job = variables.text(kJob);
  if (!job) return std::nullopt;
  LauncherInfo info;
  // A script may train on several devices, destroy the group and go on to test on one.
  if (request.after_group && request.devices == 1 && request.num_nodes == 1) {
    info.one_per_node = true;
    return info;
  }
  info.world_size = variables.count("WORLD_SIZE");
  info.local_rank = variables.index("LOCAL_RANK");
  info.local_size = variables.count("LOCAL_WORLD_SIZE");
  info.node_rank = variables.index("NODE_RANK");
  if (!info.world_size || !info.local_rank || !info.local_size || !info.node_rank) return std::nullopt;
  info.rank = product(*info.local_size, *info.node_rank) + *info.local_rank;
  info.num_nodes = *info.world_size / *info.local_size;
  // A node with one device starts nobody and has no mark, so a launch on several nodes can have no id.
  if (info.num_nodes == 1) info.job = "self-launch by process " + *job;
  return info;
}

}  // namespace cgx::environments
