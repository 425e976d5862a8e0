#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "base/record.h"

namespace cgx::strategy {

// What one rank may want of all. Each is a bit, and one rank's wish is granted for all.
enum Wish : std::uint8_t {
  kStop = 1,
  kTerminate = 2,
  kRequeue = 4,
  kHasRequeued = 8,  // rank 0 has done so alone, so a wish to requeue is void
  kValidate = 16,
  kRescue = 32,
  kRegroup = 64,  // a rank that was lost waits for its seat
};
using Wishes = std::int64_t;

// A rank's backward passes since it last told of them.
struct Load {
  double weight = 0;  // without those that are on a device
  std::int64_t passes = 0;
  std::int64_t skipped = 0;
  std::int64_t without_graph = 0;
  bool is_weighted = false;  // by the program or by samples, and not only with 0 for a missing batch
  bool is_on_device = false;

  auto fields() { return std::tie(weight, passes, skipped, without_graph, is_weighted, is_on_device); }
};

// A named part of a rank's place in its data, such as a generator's state. It is empty if the place no
// longer has it.
struct PlacePart {
  std::string name;
  Blob contents;
  // How many of the part's earlier bytes stay, before the contents and after them.
  std::size_t front = 0;
  std::size_t back = 0;

  auto fields() { return std::tie(name, contents, front, back); }
};

// All that a rank tells the others about a step, apart from its gradients.
struct Record {
  Wishes wishes = 0;
  Load load{};
  double work = 0;           // the load as the outer optimizer counts it
  double pace = 0;           // in seconds a sample, or 0
  std::int64_t metrics = 0;  // a digest of the names of the synced metrics that it has logged
  std::vector<PlacePart> place{};

  auto fields() { return std::tie(wishes, load, work, pace, metrics, place); }
};

}  // namespace cgx::strategy
