#include "environments/launchers/launchers.h"

namespace cgx::environments {

// A pod that runs the script itself, not through torchrun. Its RANK is the pod's number even where WORLD_SIZE
// counts several processes per pod.
std::optional<Clues> read_kubeflow(const Variables& variables, const Request& /*request*/) {
  if (!variables.has("PET_NNODES") || variables.has("LOCAL_RANK")) return std::nullopt;
  const auto pods = *variables.text("PET_NNODES");
  const auto range = split(pods, ":");
  if (range.empty() || range.front() != range.back()) {
    throw Refusal("PET_NNODES is '", printable(pods),
                  "', which makes the job elastic. Start it with torchrun.");
  }
  Clues clues;
  clues.num_nodes = parse_integer("PET_NNODES", range.front(), 1, kMaxWorldSize);
  clues.node_rank = variables.index(variables.first_of({"PET_NODE_RANK", "RANK"}));
  if (const auto main = variables.address("PET_MASTER_ADDR")) clues.hosts = {main->host};
  clues.port = variables.port("PET_MASTER_PORT");

  if (*clues.num_nodes > 1 && variables.count("WORLD_SIZE") == clues.num_nodes) {
    clues.rank = clues.node_rank;
    clues.world_size = clues.num_nodes;
    clues.local_rank = 0;
    clues.local_size = 1;
    return clues;
  }
  clues.one_per_node = true;
  if (to_integer(variables.text("PET_NPROC_PER_NODE").value_or(""))) {  // or a word, such as "auto"
    clues.local_size = variables.count("PET_NPROC_PER_NODE");
  }
  return clues;
}

}  // namespace cgx::environments
