#include <unistd.h>

#include "environments/launchers/launchers.h"

namespace cgx::environments {
namespace {

// Marks the processes of a self-launch, which also inherit the variables of whatever started the first. It
// holds the world size, the processes of this node and the job's name, if it has one, with blanks between.
constexpr const char* kMark = "CGX_SELF_LAUNCH";

}  // namespace

Variables::Map self_launch_variables(const Launch& launch) {
  const int local_size = launch.local_size.value_or(1);
  // A node with one device starts nobody and has no mark, so a launch on several nodes cannot make up a name.
  const std::string job =
      local_size == launch.world_size ? concat("self-launch by process ", getpid()) : launch.job;
  return {
      {kMark, concat(launch.world_size, " ", local_size, " ", job)},
      {"WORLD_SIZE", std::to_string(launch.world_size)},
      {"LOCAL_WORLD_SIZE", std::to_string(local_size)},
      {"NODE_RANK", std::to_string(launch.node_rank.value_or(0))},
  };
}

std::optional<LauncherInfo> read_self_launch(const Variables& variables, const Request& request) {
  const auto words = split(variables.text(kMark).value_or(request.self_launch), " ");
  if (words.size() < 2 || !variables.has("LOCAL_RANK") || !variables.has("NODE_RANK")) return std::nullopt;
  LauncherInfo info;
  // A script may train on several devices, destroy the group and go on to test on one.
  if (request.after_group && request.devices == 1 && request.num_nodes == 1) {
    info.one_per_node = true;
    return info;
  }
  info.world_size = parse_integer(kMark, words[0], 1, kMaxWorldSize);
  info.local_rank = variables.index("LOCAL_RANK");
  info.local_size = parse_integer(kMark, words[1], 1, kMaxWorldSize);
  info.node_rank = variables.index("NODE_RANK");
  info.rank = product(*info.local_size, *info.node_rank) + *info.local_rank;
  info.num_nodes = *info.world_size / *info.local_size;
  info.job = join({words.begin() + 2, words.end()}, " ");
  return info;
}

}  // namespace cgx::environments
