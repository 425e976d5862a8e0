#include "environments/launchers/launchers.h"

namespace cgx::environments {

std::optional<LauncherInfo> read_open_mpi(const Variables& variables, const Request& /*request*/) {
  if (!variables.has("OMPI_COMM_WORLD_RANK")) return std::nullopt;
  LauncherInfo info = read_ranks(variables, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                                 "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE");
  info.job = "Open MPI " + variables.text("PMIX_NAMESPACE").value_or("job");
  // OMPI_COMM_WORLD_NODE_RANK is not the node's number, and mpirun's own address need not be a rank's.
  info.num_nodes = variables.count("OMPI_MCA_orte_num_nodes");
  if (const auto azure = variables.address("AZ_BATCH_MASTER_NODE")) info.hosts = {azure->host};
  info.advice = "mpirun passes MASTER_ADDR and MASTER_PORT to other hosts only if told to with -x.";
  return within_allocation(info, variables);
}

}  // namespace cgx::environments
