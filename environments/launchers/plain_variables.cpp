#include "environments/launchers/launchers.h"

namespace cgx::environments {

// torch's RANK and WORLD_SIZE, or Lightning's NODE_RANK and LOCAL_RANK. They carry no job id: the processes
// may come from different jobs of a scheduler.
std::optional<Clues> read_plain_variables(const Variables& variables, const Request& request) {
  Clues clues;
  clues.rank = variables.index("RANK");
  clues.world_size = variables.count("WORLD_SIZE");
  clues.local_rank = variables.index("LOCAL_RANK");
  clues.local_size = variables.count("LOCAL_WORLD_SIZE");
  clues.node_rank = variables.index(variables.first_of({"NODE_RANK", "GROUP_RANK"}));
  if (variables.has("SLURM_JOB_ID")) clues.advice = "In a Slurm batch script, was srun left out?";
  if (clues.rank) return clues;

  // An Indexed Job of Kubernetes may as well be a sweep, so its index counts only beside a size.
  const auto pod = variables.index("JOB_COMPLETION_INDEX");
  if (!clues.node_rank && (request.num_nodes > 1 || clues.world_size > 1)) clues.node_rank = pod;

  if (clues.local_rank) {
    const int per_node = clues.local_size.value_or(request.devices);
    if (!clues.world_size) clues.world_size = product(per_node, request.num_nodes);
    if (clues.node_rank || request.num_nodes == 1) {
      clues.rank = product(per_node, clues.node_rank.value_or(0)) + *clues.local_rank;
    }
    clues.local_size = clues.node_rank || request.num_nodes > 1 ? per_node : clues.world_size;
    return clues;
  }
  if (!clues.node_rank) return clues.world_size > 1 ? std::optional(clues) : std::nullopt;

  clues.one_per_node = true;
  if (request.num_nodes == 1 && clues.world_size) {
    const int per_node = clues.local_size.value_or(request.devices);
    if (*clues.world_size % per_node != 0) {
      throw Refusal("WORLD_SIZE is ", *clues.world_size, ", which is no multiple of the ", per_node,
                    " processes of this node. Pass num_nodes, or set RANK for each process.");
    }
    clues.num_nodes = *clues.world_size / per_node;
  }
  return clues;
}

}  // namespace cgx::environments
