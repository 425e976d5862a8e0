#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "environments/gpus.h"

namespace cgx::environments {

inline constexpr int kNone = -1;

// What a process reports at the roll call.
struct Report {
  int format_version = 0;
  int rank = kNone;
  int world_size = 1;
  int local_rank = kNone;  // the launcher's word, which may be missing or virtual
  bool local_rank_is_fixed = false;
  int pid = 0;
  std::string token;                      // random, to tell two claims of one rank apart
  std::string host;                       // its name
  std::string machine;                    // see machine_id
  std::string address;                    // its own on the route to the store; empty if that is the loopback
  std::vector<Gpu> gpus;                  // those that it may take, best first; none on the CPU
  std::vector<std::string> visible_gpus;  // the name of each that it sees, by index
  std::string problem;                    // why it cannot take part
  bool serves_store = false;

  // What NCCL will meet with.
  bool uses_nccl = false;
  bool nccl_takes_mig = false;
  std::uint64_t usable_devices = 0;  // see hash_of_usable_devices

  auto fields() {
    return std::tie(format_version, rank, world_size, local_rank, local_rank_is_fixed, pid, token, host,
                    machine, address, gpus, visible_gpus, problem, serves_store, uses_nccl, nccl_takes_mig,
                    usable_devices);
  }
  bool is_valid() const;
};

// Where a rank runs.
struct Placement {
  int node = 0;
  int local_rank = 0;
  int device = kNone;

  bool operator==(const Placement&) const = default;
  auto fields() { return std::tie(node, local_rank, device); }
};

// The outcome of a roll call.
struct JobLayout {
  std::vector<std::string> hosts;     // by node; nodes are numbered by their lowest rank
  std::vector<Placement> placements;  // by rank
  std::vector<int> idle_gpus;         // by node: how many a rank sees, and no rank takes
  std::string outside_address;        // of some process that does not reach the store by the loopback
  int store_rank = kNone;             // that serves the store, unless a launcher does

  // Two ranks of a host for which NCCL needs a setting, as in "ranks 0-1 on node1". Empty if there are none.
  std::string locked_out;      // of each other's GPUs
  std::string sharing_by_mig;  // one GPU, perhaps

  bool operator==(const JobLayout&) const = default;
  auto fields() {
    return std::tie(hosts, placements, idle_gpus, outside_address, store_rank, locked_out, sharing_by_mig);
  }
  bool is_valid() const;

  // In order of local rank.
  std::vector<int> ranks_on(int node) const;
};

// Throws a Refusal if these reports, which need not be all, cannot come from one job.
void check_agreement(const std::vector<Report>& reports);

// Places a whole job's ranks. Throws a Refusal.
JobLayout arrange(std::vector<Report> reports);

// Says who is absent. `hosts` are those that the launcher named.
std::string describe_absent(const std::vector<Report>& reports, int world_size,
                            const std::vector<std::string>& hosts);

// A table with a row per node.
std::string describe(const JobLayout& layout);

}  // namespace cgx::environments
