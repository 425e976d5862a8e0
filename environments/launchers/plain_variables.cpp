#include "environments/launchers/launchers.h"

namespace cgx::environments {

// torch's RANK and WORLD_SIZE, or Lightning's NODE_RANK and LOCAL_RANK. They carry no job id: the processes
// may come from different jobs of a scheduler.
std::optional<LauncherInfo> read_plain_variables(const Variables& variables, const Request& request) {
  LauncherInfo info = read_ranks(variables, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE");
  const auto node_rank = variables.first_of({"NODE_RANK", "GROUP_RANK"});
  if (variables.has("SLURM_JOB_ID")) info.advice = "In a Slurm batch script, was srun left out?";
  if (info.rank) {
    info.node_rank = variables.index_hint(node_rank);
    // Volcano and other services run the command once on each node, and count nodes in RANK and WORLD_SIZE.
    if (!info.local_rank && request.num_nodes > 1 && info.world_size == request.num_nodes &&
        request.devices > 1) {
      info.one_per_node = true;
      info.node_rank = info.rank;
    }
    return info;
  }

  // Without RANK, these give the rank. By an old custom, LOCAL_RANK=-1 stands for none.
  if (variables.hint("LOCAL_RANK") != -1) info.local_rank = variables.index("LOCAL_RANK");
  info.node_rank = variables.index(node_rank);
  // An Indexed Job of Kubernetes may as well be a sweep, so its index counts only beside a size.
  if (!info.node_rank && (request.num_nodes > 1 || info.world_size > 1))
    info.node_rank = variables.index("JOB_COMPLETION_INDEX");
  if (info.local_rank || info.node_rank) info.local_size = variables.count("LOCAL_WORLD_SIZE");

  if (info.local_rank) {
    const int per_node = info.local_size.value_or(request.devices);
    if (!info.world_size) info.world_size = product(per_node, request.num_nodes);
    if (info.node_rank || request.num_nodes == 1) {
      info.rank = product(per_node, info.node_rank.value_or(0)) + *info.local_rank;
    }
    info.local_size = info.node_rank || request.num_nodes > 1 ? per_node : info.world_size;
    return info;
  }
  if (!info.node_rank) return info.world_size > 1 ? std::optional(info) : std::nullopt;

  info.one_per_node = true;
  if (request.num_nodes == 1 && info.world_size) {
    const int per_node = info.local_size.value_or(request.devices);
    if (*info.world_size % per_node != 0) {
      throw Refusal("WORLD_SIZE is ", *info.world_size, ", which is no multiple of the ", per_node,
                    " processes of this node. Pass num_nodes, or set RANK for each process.");
    }
    info.num_nodes = *info.world_size / per_node;
  }
  return info;
}

}  // namespace cgx::environments
