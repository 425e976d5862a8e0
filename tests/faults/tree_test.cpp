// Groups of up to 1,024 ranks in one thread, whose messages are delivered in rounds and counted.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstring>
#include <deque>
#include <numeric>
#include <random>

#include "ops/control/agreement.h"
#include "ops/control/call_order.h"
#include "ops/control/gossip.h"

namespace cgx::control {
namespace {

using testing::HasSubstr;

struct Layout {
  int hosts;
  int ranks_each;

  int size() const { return hosts * ranks_each; }
};

std::ostream& operator<<(std::ostream& stream, const Layout& layout) {
  return stream << layout.hosts << " hosts of " << layout.ranks_each;
}

class Cluster {
 public:
  struct Rank {
    Rank(Cluster& cluster, Membership members)
        : membership(std::move(members)),
          agreement(membership, tree,
                    [this, &cluster](std::span<const int> peers, const ControlMessage& message) {
                      for (const int peer : peers)
                        cluster.letters_.push_back({membership.rank, peer, to_record(message)});
                    }) {}

    const Membership membership;
    const Tree tree{membership};
    Agreement agreement;
    Gossip gossip{membership, tree};
    int sent = 0;
  };

  // Ranks are dealt to the hosts in turn, so a host's are not consecutive.
  explicit Cluster(Layout layout) : layout_(layout) {
    Membership membership{"0", true, 0, {}};
    for (int rank = 0; rank < layout.size(); ++rank)
      membership.members.push_back({rank, concat("h", host_of(rank))});
    for (; membership.rank < layout.size(); ++membership.rank) ranks.emplace_back(*this, membership);
  }

  int host_of(int rank) const { return rank % layout_.hosts; }

  // The ranks make one call each, in an order that `seed` gives. Returns how often the news had to cross from
  // host to host, one crossing after the other.
  int call(const std::function<Call(int)>& call_of, unsigned seed = 0) {
    std::vector<int> order(ranks.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, std::mt19937(seed));
    for (const int rank : order) note(ranks[rank].agreement.record_own(call_of(rank), CallOrder::kUnordered));
    for (int crossings = 0;; ++crossings) {
      std::vector<Letter> crossing;
      for (; !letters_.empty(); letters_.pop_front()) {
        const Letter& letter = letters_.front();
        ++ranks[letter.from].sent;
        host_of(letter.from) == host_of(letter.to) ? deliver(letter) : crossing.push_back(letter);
      }
      if (crossing.empty()) return crossings;
      for (const Letter& letter : crossing) deliver(letter);
    }
  }

  // One tick of every monitor. `calls_of` says how many calls a rank has made.
  void send_heartbeats(const std::function<int(int)>& calls_of) {
    std::vector<Letter> letters;
    for (const Rank& rank : ranks) {
      const int own = rank.membership.rank;
      for (const int peer : rank.tree.branches())
        letters.push_back({own, peer, to_record(rank.gossip.heartbeat_for(peer, calls_of(own), {}))});
    }
    for (const Letter& letter : letters) {
      EXPECT_LT(letter.bytes.size(), 100);
      ranks[letter.to].gossip.record(letter.from, from_record<Heartbeat>(letter.bytes));
    }
  }

  std::deque<Rank> ranks;
  std::optional<Cause> fault;

 private:
  struct Letter {
    int from;
    int to;
    std::string bytes;
  };

  void note(const std::optional<Cause>& cause) {
    if (!fault) fault = cause;
  }

  void deliver(const Letter& letter) {
    if (fault) return;
    Rank& rank = ranks[letter.to];
    const auto message = from_record<ControlMessage>(letter.bytes);
    if (const auto* tally = std::get_if<Tally>(&message))
      return note(rank.agreement.record(letter.from, *tally));
    if (const auto* agreed = std::get_if<Agreed>(&message))
      return rank.agreement.record(letter.from, *agreed);
    for (const int peer : rank.tree.branches()) {
      if (rank.tree.passes(letter.from, peer)) letters_.push_back({letter.to, peer, letter.bytes});
    }
    note(rank.agreement.record(std::get<Splits>(message)));
  }

  const Layout layout_;
  std::deque<Letter> letters_;
};

float float_in(std::span<const std::byte> bytes) {
  float value = 0;
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

Call sum_of(float value) {
  const auto add = [](std::span<std::byte> into, std::span<const std::byte> from) {
    const float sum = float_in(into) + float_in(from);
    std::memcpy(into.data(), &sum, sizeof sum);
  };
  const auto bytes = std::as_bytes(std::span(&value, 1));
  return {.text = "sum", .signature = 2, .fold = add, .values = Blob(bytes.begin(), bytes.end())};
}

class AnyLayout : public testing::TestWithParam<Layout> {
 protected:
  const int size = GetParam().size();
  const int last = size - 1;
  Cluster cluster{GetParam()};
};

TEST_P(AnyLayout, ACallCostsARankFewSocketsAndMessagesAndFewCrossings) {
  const int hosts = GetParam().hosts;
  const int crossings = cluster.call([](int) { return sum_of(1); });
  EXPECT_LE(crossings, hosts == 1 ? 0 : hosts <= 8 ? 1 : hosts <= 72 ? 3 : hosts <= 584 ? 5 : 7);
  for (Cluster::Rank& rank : cluster.ranks) {
    EXPECT_EQ(float_in(rank.agreement.take_result(1)), size);
    EXPECT_EQ(rank.sent, rank.tree.branches().size());
    EXPECT_LE(rank.tree.peers().size(), 3 * Tree::kFanOut);
    for (const int peer : rank.tree.peers())
      EXPECT_EQ(std::ranges::count(cluster.ranks[peer].tree.peers(), rank.membership.rank), 1);
  }
}

TEST_P(AnyLayout, AllRanksGetTheSameBitsWhateverTheOrderOfTheirCalls) {
  std::optional<Blob> first;
  for (unsigned call = 1; call <= 3; ++call) {
    cluster.call([](int rank) { return sum_of(1 / static_cast<float>(rank + 3)); }, call);
    for (Cluster::Rank& rank : cluster.ranks) {
      const Blob result = rank.agreement.take_result(call);
      if (!first) first = result;
      ASSERT_EQ(result, first);
    }
  }
}

TEST_P(AnyLayout, OneRankThatDiffersIsNamedAndNoRankAgrees) {
  cluster.call([&](int rank) { return rank == last ? Call{.text = "odd", .signature = 3} : sum_of(1); });
  const std::string text = cluster.fault.value_or(Cause()).text;
  EXPECT_THAT(text, HasSubstr(concat("\n  rank ", last, " (h", cluster.host_of(last), "): odd")));
  EXPECT_THAT(text, HasSubstr(size > 9 ? concat(" and ", size - 9, " more: sum") : "): sum"));
  for (const Cluster::Rank& rank : cluster.ranks) EXPECT_EQ(rank.agreement.agreed(), 0);
}

TEST_P(AnyLayout, AFailedRunIsTheCauseAndNotItsOddCall) {
  const Call failure{.text = "ended with ValueError", .signature = kFailureSignature};
  cluster.call([&](int rank) { return rank == last ? failure : sum_of(1); });
  EXPECT_EQ(cluster.fault.value_or(Cause()).text,
            concat("rank ", last, " (h", cluster.host_of(last), ") ended with ValueError"));
}

TEST_P(AnyLayout, TwoSplitsThatAreWrongDoNotCancel) {
  if (size > 100) return;  // each rank's splits reach all others
  for (const int error : {0, 1}) {
    cluster.call([&](int rank) {
      Call call{.text = "all_to_all", .signature = 2};
      for (int peer = 0; peer < size; ++peer) {
        call.sent.push_back(rank + 2 * peer + (rank == last && peer == 0 ? error : 0));
        call.expected.push_back(peer + 2 * rank + (rank == last && peer == 0 ? error : 0));
      }
      return call;
    });
    EXPECT_EQ(cluster.fault.has_value(), error != 0);
  }
  EXPECT_THAT(cluster.fault.value_or(Cause()).text,
              testing::ContainsRegex("sends [0-9]+ values to .*, which expects"));
}

TEST_P(AnyLayout, EveryRankLearnsWhoHasNotMadeACall) {
  for (int tick = 0; tick < cluster.ranks[0].tree.hops(); ++tick)
    cluster.send_heartbeats([&](int rank) { return rank == last ? 4 : 5; });
  for (int rank = 0; rank < last; ++rank) {
    const Gossip& gossip = cluster.ranks[rank].gossip;
    EXPECT_EQ(gossip.short_of(4), std::nullopt);
    EXPECT_EQ(gossip.short_of(5), (Laggards{4, RankList::of(last)}));
  }
}

INSTANTIATE_TEST_SUITE_P(Tree, AnyLayout,
                         testing::Values(Layout{1, 2}, Layout{2, 1}, Layout{8, 3}, Layout{9, 1},
                                         Layout{1, 64}, Layout{3, 20}, Layout{73, 1}, Layout{128, 8}));

// Rank 1 seems to wait for a call of rank 0's, and rank 0 for one of rank 1's.
bool finds_deadlock(std::uint64_t serial_when_rank_1_last_spoke) {
  WaitForGraph waits;
  waits.wait_for(1, "rank 0 waits", serial_when_rank_1_last_spoke);
  waits.hear(1, {.serial = 7, .awaited = 0, .text = "rank 1 waits", .awaited_serial = waits.own().serial});
  return waits.find_deadlock(0).has_value();
}

TEST(WaitForGraph, NewsFromBeforeAWaitBeganProvesNoDeadlock) {
  EXPECT_TRUE(finds_deadlock(7));
  EXPECT_FALSE(finds_deadlock(6));
}

}  // namespace
}  // namespace cgx::control
