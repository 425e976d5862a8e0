#include "environments/launchers/launchers.h"

namespace cgx::environments {

// mpirun_rsh, whose prefix changed with MVAPICH 3.
std::optional<Clues> read_mvapich(const Variables& variables, const Request& /*request*/) {
  for (const std::string prefix : {"MV2_COMM_WORLD_", "MVP_COMM_WORLD_"}) {
    if (!variables.has(prefix + "RANK")) continue;
    Clues clues;
    clues.job = "MVAPICH " + variables.text("MPIRUN_ID").value_or("job");
    clues.rank = variables.index(prefix + "RANK");
    clues.world_size = variables.count(prefix + "SIZE");
    clues.local_rank = variables.index(prefix + "LOCAL_RANK");
    clues.local_size = variables.count(prefix + "LOCAL_SIZE");
    return within_allocation(clues, variables);
  }
  return std::nullopt;
}

}  // namespace cgx::environments
