#include "environments/launchers/launchers.h"

namespace cgx::environments {

// mpirun_rsh, whose prefix changed with MVAPICH 3.
std::optional<LauncherInfo> read_mvapich(const Variables& variables, const Request& /*request*/) {
  for (const std::string prefix : {"MV2_COMM_WORLD_", "MVP_COMM_WORLD_"}) {
    if (!variables.has(prefix + "RANK")) continue;
    LauncherInfo info;
    info.job = "MVAPICH " + variables.text("MPIRUN_ID").value_or("job");
    info.rank = variables.index(prefix + "RANK");
    info.world_size = variables.count(prefix + "SIZE");
    info.local_rank = variables.index(prefix + "LOCAL_RANK");
    info.local_size = variables.count(prefix + "LOCAL_SIZE");
    return within_allocation(info, variables);
  }
  return std::nullopt;
}

}  // namespace cgx::environments
