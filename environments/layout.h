#pragma once

#include <string>
#include <vector>

namespace cgx::environments {

inline constexpr int kNone = -1;
inline constexpr int kMaxGpus = 1024;

struct Gpu {
  int index = 0;     // among those that the process sees
  std::string name;  // see gpus.h
  bool operator==(const Gpu&) const = default;
};

// What a process reports at the roll call.
struct Member {
  int format_version = 0;
  int rank = kNone;
  int world_size = 1;
  int local_rank = kNone;  // the launcher's word, which may be missing or virtual
  bool local_rank_is_fixed = false;
  int pid = 0;
  std::string token;      // random, to tell two claims of one rank apart
  std::string host;       // its name
  std::string machine;    // tells apart hosts of one name
  std::string address;    // its own on the route to the store; empty if that is the loopback
  std::vector<Gpu> gpus;  // those that it may take, best first; none on the CPU
  std::string problem;    // why it cannot take part
  bool operator==(const Member&) const = default;
};

struct Seat {
  int node = 0;
  int local_rank = 0;
  int device = kNone;
  bool operator==(const Seat&) const = default;
};

// The outcome of a roll call.
struct Layout {
  std::vector<std::string> hosts;  // by node; nodes are numbered by their lowest rank
  std::vector<Seat> seats;         // by rank
  std::string outside_address;     // of some member that does not reach the store by the loopback
  bool operator==(const Layout&) const = default;

  // In order of local rank.
  std::vector<int> ranks_on(int node) const;
};

// Throws a Refusal if these members, who need not be all, cannot belong to one job.
void check_agreement(const std::vector<Member>& members);

// Seats a whole job. Throws a Refusal.
Layout arrange(std::vector<Member> members);

// Says who is absent. `hosts` are those that the launcher named.
std::string describe_absent(const std::vector<Member>& members, int world_size,
                            const std::vector<std::string>& hosts);

// A table with a row per node.
std::string describe(const Layout& layout);

}  // namespace cgx::environments
