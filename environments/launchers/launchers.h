#pragma once

#include <optional>
#include <string>
#include <vector>

#include "environments/launch.h"

namespace cgx::environments {

// What a launcher tells a process. launch.cpp fills the gaps and holds the order of precedence.
struct LauncherInfo {
  std::string job;
  std::optional<int> rank;
  std::optional<int> world_size;
  std::optional<int> local_rank;
  std::optional<int> local_size;
  std::optional<int> node_rank;
  std::optional<int> num_nodes;
  std::vector<std::string> hosts;         // the main host first
  std::vector<std::string> unused_hosts;  // of the allocation, but not of this launch
  std::optional<bool> on_main_host;
  std::string likely_main_address;
  std::optional<int> port;
  std::optional<int> ignored_port;  // a MASTER_PORT that is known not to be the user's choice
  std::string advice;

  bool one_per_node = false;  // each process is to start the others of its node
  bool serves_store = false;
  bool is_mpi = false;
};

// Each returns nothing unless its launcher started this process, and throws a Refusal for a malformed value.
using Reader = std::optional<LauncherInfo>(const Variables&, const Request&);
Reader read_self_launch, read_torchrun, read_jsrun, read_open_mpi, read_mvapich, read_pals, read_hydra,
    read_flux, read_blaunch, read_slurm, read_pmi, read_kubeflow, read_plain_variables, read_cloud;

// Most launchers give these four numbers, under names of their own. An empty name stands for none.
LauncherInfo read_ranks(const Variables& variables, std::string_view rank, std::string_view world_size,
                        std::string_view local_rank, std::string_view local_size);

// The processes on `nodes` equal nodes. Throws a Refusal if that is absurd.
int product(int per_node, int nodes);

// The scheduler's job that another launcher runs in.
struct Allocation {
  std::string job;
  std::vector<std::string> hosts;
};
Allocation slurm_allocation(const Variables& variables);
Allocation pbs_allocation(const Variables& variables);
Allocation lsf_allocation(const Variables& variables);

// Completes what an MPI launcher tells, as it names no hosts itself, from the scheduler around it.
LauncherInfo within_allocation(LauncherInfo info, const Variables& variables);

// Whether srun started this process, or a script that did. An interactive shell does not count.
bool in_slurm_step(const Variables& variables);

// Throws a Refusal if a batch script that asked for several tasks or nodes runs this process by itself.
void check_srun_not_forgotten(const Variables& variables);

}  // namespace cgx::environments
