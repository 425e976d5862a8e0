#include "environments/launchers/launchers.h"

namespace cgx::environments {

// Flux names no hosts, so a job on several needs MASTER_ADDR.
std::optional<LauncherInfo> read_flux(const Variables& variables, const Request& /*request*/) {
  if (!variables.has("FLUX_TASK_RANK")) return std::nullopt;
  LauncherInfo info = read_ranks(variables, "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", "");
  info.job = "Flux job " + variables.text("FLUX_JOB_ID").value_or("");
  info.num_nodes = variables.count_hint("FLUX_JOB_NNODES");
  if (info.num_nodes == 1) info.local_size = info.world_size;
  return info;
}

}  // namespace cgx::environments
