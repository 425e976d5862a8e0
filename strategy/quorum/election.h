#pragma once

#include <stdexcept>

#include "strategy/quorum/voter.h"

namespace cgx::strategy {

// How a process reaches the others.
class Network {
 public:
  struct Call {
    Endpoint door;
    bool is_awaited = true;  // otherwise it is thought to be lost, and gets only a moment
  };

  virtual ~Network() = default;

  // Makes all the calls at once, and returns the answers that have come.
  virtual std::vector<View> ask(const std::vector<Call>& calls, const Request& request) = 0;

  // Lets another election go on for a while.
  virtual void give_way() = 0;
};

struct NoQuorum : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Election {
  std::int64_t after = 0;       // the number of the generation that is ending
  std::vector<int> suspects{};  // the ranks that are thought to be lost
  bool admits = false;          // processes that have come back
};

// Returns a later generation, which need not hold this process. Throws NoQuorum.
//
// A generation's members choose its one successor by Paxos (Lamport 1998). A proposer asks all for a promise
// to accept no earlier ballot. With a quorum of promises it proposes the members that have answered, unless
// one of those has accepted a proposal already; then it must propose the latest of those. Once a quorum has
// accepted, that is the successor, even if the proposer dies at once. It may hold a process that has died
// since, and is then succeeded in its turn.
Generation elect(Voter& voter, Network& network, const Election& election);

}  // namespace cgx::strategy
