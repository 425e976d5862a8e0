#pragma once

#include <optional>
#include <string>
#include <vector>

#include "environments/launch.h"

namespace cgx::environments {

// The hosts that a launcher or a scheduler names. Many launches can do without them, so a malformed list is
// refused only once it is needed.
struct Hosts {
  std::vector<std::string> names;  // the main host first
  std::string problem{};           // why there are none

  template <typename Read>
  static Hosts read(const Read& read_names) {
    try {
      return {read_names()};
    } catch (const Refusal& refusal) {
      return {{}, refusal.what()};
    }
  }

  // The host in a variable that holds one address, if it is set.
  static Hosts at(const Variables& variables, std::string_view name);
};

// What a launcher tells a process. launch.cpp fills the gaps and holds the order of precedence.
struct LauncherInfo {
  std::string job;
  std::optional<int> rank;
  std::optional<int> world_size;
  std::optional<int> local_rank;
  std::optional<int> local_size;
  std::optional<int> node_rank;
  std::optional<int> num_nodes;
  Hosts hosts;
  bool may_skip_hosts = false;            // then the main host is rank 0's, and may be any of them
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

// Each returns nothing unless its launcher started this process, and throws a Refusal if a value that
// the launch needs is malformed. What the roll call can find out by itself is read as a hint.
using Reader = std::optional<LauncherInfo>(const Variables&, const Request&);
Reader read_self_launch, read_torchrun, read_jsrun, read_open_mpi, read_mvapich, read_pals, read_hydra,
    read_flux, read_blaunch, read_submitit, read_slurm, read_pmi, read_kubeflow, read_plain_variables,
    read_cloud;

// Most launchers give these four numbers, under names of their own. An empty name stands for none. The
// last two are hints.
LauncherInfo read_ranks(const Variables& variables, std::string_view rank, std::string_view world_size,
                        std::string_view local_rank, std::string_view local_size);

// The words of another process's command. Empty if they cannot be read.
std::vector<std::string> command_line_of(std::int64_t process);

// The processes on `nodes` equal nodes. Throws a Refusal if that is absurd.
int product(int per_node, int nodes);

// The scheduler's job that another launcher runs in.
struct Allocation {
  std::string job;
  Hosts hosts;
};
Allocation slurm_allocation(const Variables& variables);
Allocation pbs_allocation(const Variables& variables);
Allocation lsf_allocation(const Variables& variables);

// Completes what an MPI launcher tells, as it names no hosts itself, from the scheduler around it. `id`
// tells this launch from the others of that job, if anything does.
LauncherInfo within_allocation(LauncherInfo info, std::string_view launcher,
                               const std::optional<std::string>& id, const Variables& variables);

// The hosts of a SageMaker job that train with this one. Throws a Refusal.
std::vector<std::string> sagemaker_hosts(const Variables& variables);

// Whether srun started this process, or a script that did. An interactive shell does not count.
bool in_slurm_step(const Variables& variables);

// As in "step 7.0", if srun started this process or one of its ancestors.
std::optional<std::string> slurm_step(const Variables& variables);

// Where a cluster has an MpiDefault, every srun sets the variables of PMI or PALS. Returns whether this
// process has merely inherited those: in the shell of `srun --pty`, or in a job that a task has submitted.
bool has_inherited_slurms_pmi(const Variables& variables);

// Throws a Refusal if a batch script that asked for several tasks or nodes runs this process by itself.
void check_srun_not_forgotten(const Variables& variables);

}  // namespace cgx::environments
