#include "environments/launchers/launchers.h"

namespace cgx::environments {

std::optional<Clues> read_torchrun(const Variables& variables, const Request& /*request*/) {
  if (!variables.has("TORCHELASTIC_RUN_ID") || !variables.has("RANK")) return std::nullopt;
  Clues clues;
  // The restart count is left out: each agent keeps its own, and they differ once one node has failed.
  clues.job = "torchrun " + *variables.text("TORCHELASTIC_RUN_ID");
  clues.rank = variables.index("RANK");
  clues.world_size = variables.count("WORLD_SIZE");
  clues.local_rank = variables.index("LOCAL_RANK");
  clues.local_size = variables.count("LOCAL_WORLD_SIZE");
  clues.node_rank = variables.index("GROUP_RANK");
  clues.num_nodes = variables.count("GROUP_WORLD_SIZE");
  clues.serves_store = variables.text("TORCHELASTIC_USE_AGENT_STORE") == "True";

  // With --virtual-local-rank every worker is told 0. An agent's ranks are consecutive, so where the agents
  // are of one size the true local rank follows; elsewhere the roll call finds it.
  if (clues.local_rank == 0 && clues.rank && clues.local_size && clues.node_rank && clues.num_nodes &&
      std::int64_t{*clues.local_size} * *clues.num_nodes == clues.world_size &&
      *clues.rank / *clues.local_size == *clues.node_rank) {
    clues.local_rank = *clues.rank % *clues.local_size;
  }
  return clues;
}

}  // namespace cgx::environments
