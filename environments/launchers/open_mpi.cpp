#include "environments/launchers/launchers.h"

namespace cgx::environments {

std::optional<LauncherInfo> read_open_mpi(const Variables& variables, const Request& /*request*/) {
  if (!variables.has("OMPI_COMM_WORLD_RANK")) return std::nullopt;
  LauncherInfo info = read_ranks(variables, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                                 "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE");
  // OMPI_COMM_WORLD_NODE_RANK is not the node's number, and mpirun's own address need not be a rank's.
  info.num_nodes = variables.count_hint("OMPI_MCA_orte_num_nodes");  // Open MPI 5 does not tell
  info.hosts = Hosts::at(variables, "AZ_BATCH_MASTER_NODE");
  // SageMaker gives its MASTER_ADDR and MASTER_PORT only to the ranks on mpirun's own host, and SM_HOSTS to
  // all.
  if (variables.has("SM_HOSTS")) {
    info.hosts = Hosts::read([&] { return sagemaker_hosts(variables); });
    info.ignored_port = 7777;
  }
  info.advice = "mpirun passes MASTER_ADDR and MASTER_PORT to other hosts only if told to with -x.";
  return within_allocation(info, "Open MPI", variables.text("PMIX_NAMESPACE"), variables);
}

}  // namespace cgx::environments
