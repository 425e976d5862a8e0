#include "environments/launchers/launchers.h"

namespace cgx::environments {

Clues within_allocation(Clues clues, const Variables& variables) {
  clues.is_mpi = true;
  for (const auto read : {slurm_allocation, pbs_allocation, lsf_allocation}) {
    const Allocation allocation = read(variables);
    if (allocation.job.empty()) continue;
    clues.job += " in " + allocation.job;
    // A launch on part of the allocation may leave out its first host.
    const std::size_t most_hosts = clues.num_nodes.value_or(clues.world_size.value_or(kMaxWorldSize));
    if (clues.hosts.empty() && most_hosts >= allocation.hosts.size()) clues.hosts = allocation.hosts;
    break;
  }
  return clues;
}

}  // namespace cgx::environments
