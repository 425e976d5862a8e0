#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "base/record.h"
#include "strategy/quorum/generation.h"

namespace cgx::strategy {

// All that a process knows. It tells this in every request and every answer.
struct View {
  std::string job;
  int rank = 0;
  Seat seat{};
  Generation generation{};  // the latest that it has heard of

  // Its part in the election of the next.
  std::int64_t promised = 0;  // it accepts no lower ballot
  std::int64_t accepted = 0;  // the ballot of the proposal, or 0
  Generation proposal{};

  bool is_ready = false;    // it has come back, has set up, and waits for its seat
  bool is_leaving = false;  // it still votes, but wants no seat
  bool is_over = false;     // the fit has finished
  int store_port = 0;       // at which the first member serves the generation's store

  bool is_member() const { return generation.holds(rank, seat.process); }
  bool is_training() const { return is_member() && !is_leaving; }

  auto fields() {
    return std::tie(job, rank, seat, generation, promised, accepted, proposal, is_ready, is_leaving, is_over,
                    store_port);
  }
};

struct Request {
  enum class Kind : std::uint8_t { kTell, kPrepare, kAccept };

  Kind kind = Kind::kTell;
  View sender{};
  std::int64_t ballot = 0;
  Generation proposal{};

  auto fields() { return std::tie(kind, sender, ballot, proposal); }
};

// Answers the requests of other processes, as an acceptor does in Paxos. Every method is safe on any thread.
class Voter {
 public:
  // `ranks` is the size of the launch.
  Voter(View own, int ranks) : own_(std::move(own)), ranks_(ranks) {}

  View view() const;
  void change(const std::function<void(View&)>& change);

  // These do nothing, and return that, for a process of another job.
  std::optional<View> answer(const Request& request);
  bool learn(const View& other);

  // Does nothing unless it is later than the one that is known.
  void adopt(const Generation& generation);

  // By rank, the processes without a seat that have been heard from in this generation.
  std::map<int, View> outsiders() const;

 private:
  bool fits(const Generation& generation) const;

  mutable std::mutex mutex_;
  View own_;
  const int ranks_;
  std::map<int, View> outsiders_;
};

}  // namespace cgx::strategy
