#include "environments/launchers/launchers.h"

namespace cgx::environments {

LauncherInfo within_allocation(LauncherInfo info, const Variables& variables) {
  info.is_mpi = true;
  for (const auto read : {slurm_allocation, pbs_allocation, lsf_allocation}) {
    const Allocation allocation = read(variables);
    if (allocation.job.empty()) continue;
    info.job += " in " + allocation.job;
    // A launch on part of the allocation may leave out its first host.
    const std::size_t most_hosts = info.num_nodes.value_or(info.world_size.value_or(kMaxWorldSize));
    if (info.hosts.empty() && most_hosts >= allocation.hosts.size()) info.hosts = allocation.hosts;
    break;
  }
  return info;
}

}  // namespace cgx::environments
