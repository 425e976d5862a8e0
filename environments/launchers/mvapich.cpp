#include "environments/launchers/launchers.h"

namespace cgx::environments {

// mpirun_rsh, whose prefix changed with MVAPICH 3.
std::optional<LauncherInfo> read_mvapich(const Variables& variables, const Request& /*request*/) {
  for (const std::string prefix : {"MV2_COMM_WORLD_", "MVP_COMM_WORLD_"}) {
    if (!variables.has(prefix + "RANK")) continue;
    const LauncherInfo info =
        read_ranks(variables, prefix + "RANK", prefix + "SIZE", prefix + "LOCAL_RANK", prefix + "LOCAL_SIZE");
    return within_allocation(info, "MVAPICH", variables.text("MPIRUN_ID"), variables);
  }
  return std::nullopt;
}

}  // namespace cgx::environments
