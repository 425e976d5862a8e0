#include "environments/launchers/launchers.h"

namespace cgx::environments {

LauncherInfo within_allocation(LauncherInfo info, std::string_view launcher,
                               const std::optional<std::string>& id, const Variables& variables) {
  info.is_mpi = true;
  info.job = concat(launcher, " ", id.value_or("job"));
  for (const auto read : {slurm_allocation, pbs_allocation, lsf_allocation}) {
    const Allocation allocation = read(variables);
    if (allocation.job.empty()) continue;
    info.job += " in " + allocation.job;
    if (!info.hosts.names.empty()) break;

    // A launch on part of the allocation may leave out its first host, so the ranks look for rank 0 on all.
    // Without an id they might find another launch's, and must go by what is likely.
    const int hosts = static_cast<int>(allocation.hosts.names.size());
    info.may_skip_hosts = id && hosts > 1 && info.num_nodes < hosts;
    if (id || info.num_nodes.value_or(info.world_size.value_or(hosts)) >= hosts)
      info.hosts = allocation.hosts;
    break;
  }
  return info;
}

}  // namespace cgx::environments
