#include "environments/launchers/launchers.h"

namespace cgx::environments {

std::optional<LauncherInfo> read_torchrun(const Variables& variables, const Request& /*request*/) {
  if (!variables.has("TORCHELASTIC_RUN_ID") || !variables.has("RANK")) return std::nullopt;
  LauncherInfo info = read_ranks(variables, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE");
  // The restart count is left out: each agent keeps its own, and they differ once one node has failed.
  info.job = "torchrun " + *variables.text("TORCHELASTIC_RUN_ID");
  info.node_rank = variables.index_hint("GROUP_RANK");
  info.num_nodes = variables.count_hint("GROUP_WORLD_SIZE");
  info.serves_store = variables.text("TORCHELASTIC_USE_AGENT_STORE") == "True";

  // With --virtual-local-rank every worker is told 0. An agent's ranks are consecutive, so where the agents
  // are of one size the true local rank follows; elsewhere the roll call finds it.
  if (info.local_rank == 0 && info.rank && info.local_size && info.node_rank && info.num_nodes &&
      std::int64_t{*info.local_size} * *info.num_nodes == info.world_size &&
      *info.rank / *info.local_size == *info.node_rank) {
    info.local_rank = *info.rank % *info.local_size;
  }
  return info;
}

}  // namespace cgx::environments
