#include "strategy/quorum/election.h"

#include <algorithm>

namespace cgx::strategy {
namespace {

constexpr int kMostBallots = 20;

class Proposer {
 public:
  Proposer(Voter& voter, Network& network, const Election& election, Generation ending)
      : voter_(voter), network_(network), election_(election), ending_(std::move(ending)) {}

  // Any member may propose, but the lowest goes first.
  void wait_for_turn() {
    constexpr std::ptrdiff_t kMostTurns = 5;
    const int own = voter_.view().rank;
    const auto goes_before = [&](int rank) { return rank < own && !is_suspect(rank); };
    const auto turns = std::min(std::ranges::count_if(ending_.members(), goes_before), kMostTurns);
    for (int turn = 0; turn < turns && !is_decided(); ++turn) network_.give_way();
  }

  bool is_decided() const { return voter_.view().generation.number > election_.after; }

  void try_ballot() {
    const View own = voter_.view();
    if (own.generation.number != election_.after) return;
    const auto ranks = std::ssize(ending_.seats);
    const std::int64_t ballot = (std::max(own.promised, highest_) / ranks + 1) * ranks + own.rank;

    const std::vector<View> answers = ask(candidates(), {Request::Kind::kPrepare, own, ballot});
    if (is_decided()) return;
    if (const std::vector<int> reached = members_among(answers); !ending_.is_quorum(reached)) {
      throw NoQuorum(
          concat("only ", reached.size(), " of the ", ending_.members().size(),
                 " ranks can be reached, and the others may be going on behind a cut in the network"));
    }
    if (highest_ > ballot) return;

    const Generation proposal = proposal_for(answers);
    std::vector<Network::Call> calls;
    for (const View& each : answers) {
      if (each.rank != own.rank) calls.push_back({door_of(each)});
    }
    std::vector<View> votes = ask(calls, {Request::Kind::kAccept, own, ballot, proposal});
    std::erase_if(votes, [&](const View& each) { return each.accepted != ballot; });
    if (!ending_.is_quorum(members_among(votes))) return;
    voter_.adopt(proposal);
    ask(calls, {Request::Kind::kTell, voter_.view()});
  }

 private:
  bool is_suspect(int rank) const { return std::ranges::count(election_.suspects, rank) > 0; }
  bool is_member(const View& view) const { return ending_.holds(view.rank, view.seat.process); }
  Endpoint door_of(const View& view) const {
    return (is_member(view) ? ending_.seats[view.rank] : view.seat).door;
  }

  std::vector<Network::Call> candidates() const {
    std::vector<Network::Call> calls;
    const int own = voter_.view().rank;
    for (const int rank : ending_.members()) {
      if (rank != own) calls.push_back({ending_.seats[rank].door, !is_suspect(rank)});
    }
    for (const auto& [rank, view] : voter_.outsiders()) {
      if (election_.admits && view.is_ready && ending_.seats[rank].process == 0)
        calls.push_back({view.seat.door});
    }
    return calls;
  }

  // Asks this process too.
  std::vector<View> ask(const std::vector<Network::Call>& calls, const Request& request) {
    const std::optional<View> own = voter_.answer(request);
    std::vector<View> answers = network_.ask(calls, request);
    std::erase_if(answers, [&](const View& each) { return !voter_.learn(each); });
    if (own) answers.push_back(*own);
    for (const View& each : answers) highest_ = std::max(highest_, each.promised);
    return answers;
  }

  std::vector<int> members_among(const std::vector<View>& views) const {
    std::vector<int> ranks = ending_.members();
    std::erase_if(ranks, [&](int rank) {
      return std::ranges::none_of(views,
                                  [&](const View& each) { return each.rank == rank && is_member(each); });
    });
    return ranks;
  }

  Generation proposal_for(const std::vector<View>& answers) const {
    const View& latest = *std::ranges::max_element(answers, {}, &View::accepted);
    if (latest.accepted != 0) return latest.proposal;
    Generation next{ending_.number + 1, ending_.seats};
    for (Seat& seat : next.seats) seat.process = 0;
    for (const View& each : answers) {
      const bool may_sit = is_member(each) || (election_.admits && each.is_ready);
      if (may_sit && !each.is_leaving) next.seats[each.rank] = {door_of(each), each.seat.process};
    }
    return next;
  }

  Voter& voter_;
  Network& network_;
  const Election& election_;
  const Generation ending_;
  std::int64_t highest_ = 0;  // of the ballots that it has heard of
};

}  // namespace

Generation elect(Voter& voter, Network& network, const Election& election) {
  Proposer proposer(voter, network, election, voter.view().generation);
  proposer.wait_for_turn();
  for (int ballots = 0; !proposer.is_decided(); ++ballots) {
    if (ballots == kMostBallots) throw NoQuorum("the ranks that are left could not agree on who goes on");
    proposer.try_ballot();
    if (proposer.is_decided()) break;
    network.give_way();
    proposer.wait_for_turn();
  }
  return voter.view().generation;
}

}  // namespace cgx::strategy
