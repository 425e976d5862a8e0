#include "environments/host_list.h"
#include "environments/launchers/launchers.h"

namespace cgx::environments {
namespace {

// On a Cray, Slurm and Flux set PALS's variables for their own tasks, of which they know more.
bool is_imitated(const Variables& variables) {
  const auto agrees = [&](std::string_view rank, std::string_view size) {
    return variables.text(rank) == variables.text("PALS_RANKID") &&
           (!variables.has("PMI_SIZE") || variables.text(size) == variables.text("PMI_SIZE"));
  };
  return agrees("FLUX_TASK_RANK", "FLUX_JOB_SIZE") || has_inherited_slurms_pmi(variables) ||
         (in_slurm_step(variables) && agrees("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"));
}

}  // namespace

// Cray's mpiexec, usually under PBS.
std::optional<LauncherInfo> read_pals(const Variables& variables, const Request& request) {
  if (!variables.has("PALS_RANKID") || (!request.launcher && is_imitated(variables))) return std::nullopt;
  LauncherInfo info;
  info.rank = variables.index("PALS_RANKID");
  info.world_size = variables.count("PMI_SIZE");  // absent in PMIx mode
  info.local_rank = variables.index_hint(variables.first_of({"PALS_LOCAL_RANKID", "PMI_LOCAL_RANK"}));
  info.local_size = variables.count_hint(variables.first_of({"PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE"}));
  info.node_rank = variables.index_hint("PALS_NODEID");
  info = within_allocation(info, "PALS", variables.text("PALS_APID"), variables);
  if (!info.world_size && !info.hosts.names.empty()) {
    info.num_nodes = info.hosts.names.size();
    info.advice =
        "PALS gives no world size, so every node of the job was taken to run as many ranks as this "
        "one. If that is wrong, export WORLD_SIZE.";
  }
  return info;
}

Allocation pbs_allocation(const Variables& variables) {
  const auto job = variables.text("PBS_JOBID");
  if (!job) return {};
  return {"PBS job " + *job, Hosts::read([&] { return read_host_file(variables, "PBS_NODEFILE"); })};
}

}  // namespace cgx::environments
