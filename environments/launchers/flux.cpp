#include "environments/launchers/launchers.h"

namespace cgx::environments {

// Flux names no hosts, so a job on several needs MASTER_ADDR.
std::optional<Clues> read_flux(const Variables& variables, const Request& /*request*/) {
  if (!variables.has("FLUX_TASK_RANK")) return std::nullopt;
  Clues clues;
  clues.job = "Flux job " + variables.text("FLUX_JOB_ID").value_or("");
  clues.rank = variables.index("FLUX_TASK_RANK");
  clues.world_size = variables.count("FLUX_JOB_SIZE");
  clues.local_rank = variables.index("FLUX_TASK_LOCAL_ID");
  clues.num_nodes = variables.count("FLUX_JOB_NNODES");
  if (clues.num_nodes == 1) clues.local_size = clues.world_size;
  return clues;
}

}  // namespace cgx::environments
