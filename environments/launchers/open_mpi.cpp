#include "environments/launchers/launchers.h"

namespace cgx::environments {

std::optional<Clues> read_open_mpi(const Variables& variables, const Request& /*request*/) {
  if (!variables.has("OMPI_COMM_WORLD_RANK")) return std::nullopt;
  Clues clues;
  clues.job = "Open MPI " + variables.text("PMIX_NAMESPACE").value_or("job");
  clues.rank = variables.index("OMPI_COMM_WORLD_RANK");
  clues.world_size = variables.count("OMPI_COMM_WORLD_SIZE");
  clues.local_rank = variables.index("OMPI_COMM_WORLD_LOCAL_RANK");
  clues.local_size = variables.count("OMPI_COMM_WORLD_LOCAL_SIZE");
  // OMPI_COMM_WORLD_NODE_RANK is not the node's number, and mpirun's own address need not be a rank's.
  clues.num_nodes = variables.count("OMPI_MCA_orte_num_nodes");
  if (const auto azure = variables.address("AZ_BATCH_MASTER_NODE")) clues.hosts = {azure->host};
  clues.advice = "mpirun passes MASTER_ADDR and MASTER_PORT to other hosts only if told to with -x.";
  return within_allocation(clues, variables);
}

}  // namespace cgx::environments
