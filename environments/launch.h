#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/variables.h"

namespace cgx::environments {

// What the user asked for. Each optional replaces what would be detected.
struct Request {
  std::optional<std::string> launcher;
  std::optional<int> global_rank;
  std::optional<int> world_size;
  std::optional<int> local_rank;
  std::optional<int> device_index;
  std::optional<Address> main_address;
  std::optional<int> main_port;
  int devices = 1;
  int num_nodes = 1;

  // What the process knows of itself.
  bool has_group = false;       // of several processes, whose store then serves for the roll call
  bool after_group = false;     // it has had a process group, and has destroyed it
  bool is_interactive = false;  // it is a notebook's kernel, or has a prompt
  std::string self_launch;      // the CGX_SELF_LAUNCH of the processes that it has started
};

// Where the job's store is. The first process of the main host serves it.
struct StoreEndpoint {
  std::vector<std::string> addresses;    // of the main host, best first; empty if nothing tells
  std::vector<std::string> other_hosts;  // of which one is the main host, if rank 0 is not on the first
  std::string problem;                   // why a list of hosts gave no addresses
  std::string stand_in;                  // tried while none of those resolves
  int port = 0;                          // 0 if a self-launch has yet to choose one
  bool port_is_given = false;            // by the user
  std::optional<bool> on_main_host;      // unset: find out from the address
  bool loopback_only = false;
  bool served_by_launcher = false;
};

// One process's place in a job, as far as it can be known without talking to the others.
struct Launch {
  std::string launcher;
  std::string job;  // equal on the processes of one job, and as far as possible on no others
  int rank = 0;
  int world_size = 1;
  std::optional<int> local_rank;
  std::optional<int> local_size;
  std::optional<int> node_rank;
  std::optional<int> num_nodes;
  StoreEndpoint store;
  std::vector<std::string> hosts;  // where processes are expected, if the launcher says
  std::string advice;              // what commonly keeps a rank away under this launcher

  bool starts_others = false;  // this process is to start the other local_size - 1 of its host
  bool ranks_set_by_hand = false;
  bool can_ask_mpi = false;
};

// Reads the launch from the variables, with no side effects. Throws a Refusal.
Launch detect(const Variables& variables, const Request& request);

// For a process that `detect` refused: enough of a launch to tell the others why, if they can be found.
std::optional<Launch> salvage(const Variables& variables, const Request& request);

// Throws std::invalid_argument for a name that `detect` does not know.
void check_launcher_name(const std::string& name);

// The variables that make processes part of a launch with `starts_others`, all but LOCAL_RANK.
Variables::Map self_launch_variables(const Launch& launch);

// Whether Slurm's warning signal would reach every process of the launch, and only once, and Lightning would
// resume the requeued job. Never throws.
bool can_requeue(const Launch& launch, const Variables& variables);

}  // namespace cgx::environments
