#include "environments/launchers/launchers.h"

namespace cgx::environments {

// A pod that runs the script itself, not through torchrun. Its RANK is the pod's number. Its WORLD_SIZE
// is of no use: it counts processes if nprocPerNode is a number, and pods if that is "auto", the default.
std::optional<LauncherInfo> read_kubeflow(const Variables& variables, const Request& /*request*/) {
  if (!variables.has("PET_NNODES") || variables.index_hint("LOCAL_RANK")) return std::nullopt;
  const auto pods = *variables.text("PET_NNODES");
  const auto range = split(pods, ":");
  if (range.empty() || range.front() != range.back()) {
    throw Refusal("PET_NNODES is '", printable(pods),
                  "', which makes the job elastic. Start it with torchrun.");
  }
  LauncherInfo info;
  info.num_nodes = parse_integer("PET_NNODES", range.front(), 1, kMaxWorldSize);
  info.node_rank = variables.index(variables.first_of({"PET_NODE_RANK", "RANK"}));
  info.hosts = Hosts::at(variables, "PET_MASTER_ADDR");
  if (info.num_nodes > 1 && !variables.has("MASTER_PORT")) info.port = variables.port("PET_MASTER_PORT");
  info.one_per_node = true;
  if (variables.hint("PET_NPROC_PER_NODE")) {  // or a word, such as "auto"
    info.local_size = variables.count("PET_NPROC_PER_NODE");
  }
  return info;
}

}  // namespace cgx::environments
