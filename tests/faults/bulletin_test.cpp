// Ranks that post, cast and read in one thread, while a seed chooses which rank or message goes next.

#include "ops/control/bulletin.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace cgx::control {
namespace {

struct Action {
  enum class Kind : std::uint8_t { kPost, kCast, kCall, kRead };

  Kind kind;
  std::string topic{};  // the same on all ranks that post or cast it, and never used again
  std::string name{};
  std::int64_t stage = 0;
  bool is_late = false;  // a post that is filled afterwards
};
using Program = std::vector<Action>;
using enum Action::Kind;

class Board {
 public:
  Board(const std::vector<int>& hosts, std::vector<Program> programs, unsigned seed) : random_(seed) {
    Membership membership{"0", true, 0, {}};
    for (const int host : hosts) membership.members.push_back({membership.size(), concat("h", host)});
    for (; membership.rank < membership.size(); ++membership.rank) {
      for (const Action& action : programs[membership.rank]) {
        if (action.kind != kPost && action.kind != kCast) continue;
        expected_.try_emplace(action.topic, hosts.size()).first->second[membership.rank] =
            contents_of(membership.rank, action.topic);
      }
      ranks_.emplace_back(*this, membership, std::move(programs[membership.rank]));
    }
  }

  // Checks every reply. Monitors tick only when nothing else can happen.
  void run() {
    while (true) {
      while (!moves_.empty()) {
        std::swap(moves_[random_() % moves_.size()], moves_.back());
        const std::function<void()> move = std::move(moves_.back());
        moves_.pop_back();
        move();
      }
      if (std::ranges::all_of(ranks_, &Rank::has_ended)) return;
      ++ticks;
      for (Rank& rank : ranks_) rank.bulletin.flush();
      ASSERT_FALSE(moves_.empty()) << "a deadlock";
      ASSERT_LT(ticks, 100);
    }
  }

  int ticks = 0;
  int most_on_a_branch = 0;  // messages, one way

 private:
  struct Rank {
    Rank(Board& board, Membership members, Program actions)
        : membership(std::move(members)),
          bulletin(membership, tree,
                   [this, &board](std::span<const int> peers, const ControlMessage& message) {
                     for (const int peer : peers) board.send(membership.rank, peer, std::get<Notes>(message));
                   }),
          program(std::move(actions)) {
      board.wake(*this);
    }

    bool has_ended() const { return next == program.size(); }

    const Membership membership;
    const Tree tree{membership};
    Bulletin bulletin;
    const Program program;
    std::size_t next = 0;
    bool is_awake = false;
    std::map<std::string, Bulletin::Ticket> tickets;
  };

  struct Wire {
    std::deque<Notes> messages;
    int count = 0;
  };

  static Blob contents_of(int rank, const std::string& topic) {
    return to_blob(topic + std::to_string(rank));
  }

  void send(int from, int to, const Notes& notes) {
    Wire& wire = wires_[{from, to}];
    wire.messages.push_back(notes);
    most_on_a_branch = std::max(most_on_a_branch, ++wire.count);
    ASSERT_LT(wire.count, 1000) << "the blanks never end";
    moves_.emplace_back([this, &wire, from, to] {
      ranks_[to].bulletin.record(from, wire.messages.front());
      wire.messages.pop_front();
      wake(ranks_[to]);
    });
  }

  void wake(Rank& rank) {
    if (rank.has_ended() || std::exchange(rank.is_awake, true)) return;
    moves_.emplace_back([this, &rank] {
      rank.is_awake = false;
      if (!act(rank, rank.program[rank.next])) return;
      ++rank.next;
      wake(rank);
    });
  }

  // Returns false if the rank must wait.
  bool act(Rank& rank, const Action& action) {
    Bulletin& bulletin = rank.bulletin;
    if (action.kind == kRead) {
      const std::optional<Bulletin::Replies> replies = bulletin.ask(rank.tickets.at(action.topic));
      EXPECT_TRUE(!replies || *replies == expected_[action.topic])
          << action.topic << " on rank " << rank.membership.rank;
      return replies.has_value();
    }
    const Blob contents = contents_of(rank.membership.rank, action.topic);
    if (action.kind == kCast) rank.tickets[action.topic] = bulletin.cast(contents);
    if (action.kind != kPost) {
      bulletin.note_call();
      return true;
    }
    const Bulletin::Ticket& ticket = rank.tickets[action.topic] =
        bulletin.post(action.name, action.stage, action.is_late ? std::nullopt : std::optional(contents));
    if (action.is_late) {
      moves_.emplace_back([this, &rank, &ticket, contents] {
        rank.bulletin.fill(ticket, contents);
        wake(rank);
      });
    }
    return true;
  }

  std::mt19937 random_;
  std::vector<std::function<void()>> moves_;
  std::map<std::string, Bulletin::Replies> expected_;
  std::deque<Rank> ranks_;
  std::map<std::pair<int, int>, Wire> wires_;
};

// Mostly small groups. Nine hosts, or nine ranks below one leader, make the tree deeper.
std::vector<int> hosts_for(unsigned seed) {
  std::mt19937 random(seed);
  std::vector<int> hosts(seed % 25 == 0 ? 10 + random() % 12 : 1 + random() % 6);
  const std::size_t count = seed % 50 == 0 ? 2 * hosts.size() : 1 + random() % 3;
  for (int& host : hosts) host = static_cast<int>(random() % count);
  return hosts;
}

// In each stage a rank posts some of the names, in an order of its own. It reads them then or later.
Program program_for(unsigned seed, int rank) {
  std::mt19937 shared(seed);
  std::mt19937 own(seed * 100 + rank + 1);
  const unsigned left_out = shared() % 4;  // of four posts
  const unsigned put_off = shared() % 3;   // of three reads
  Program program;
  std::vector<std::string> unread;
  const auto read = [&](bool all) {
    std::ranges::shuffle(unread, own);
    for (; !unread.empty() && (all || own() % 3 >= put_off); unread.pop_back())
      program.push_back({kRead, unread.back()});
  };
  for (int turn = 0; turn < 3; ++turn) {
    for (int stage = 0, stages = static_cast<int>(shared() % 4); stage < stages; ++stage) {
      std::vector<std::string> names = {"a", "a", "b"};
      std::ranges::shuffle(names, own);
      std::map<std::string, int> repeats;
      for (const std::string& name : names) {
        if (own() % 4 < left_out) continue;
        unread.push_back(concat(name, repeats[name]++, " of stage ", stage, " in turn ", turn));
        program.push_back({kPost, unread.back(), name, stage, own() % 4 == 0});
      }
      read(false);
    }
    const bool casts = shared() % 2 == 0;
    program.push_back({casts ? kCast : kCall, concat("the ballot of turn ", turn)});
    if (casts) unread.push_back(program.back().topic);
    read(turn == 2);
  }
  return program;
}

TEST(Bulletin, GivesEachReaderExactlyTheRanksThatHavePosted) {
  for (unsigned seed = 0; seed < 600 && !HasFailure(); ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    const std::vector<int> hosts = hosts_for(seed);
    std::vector<Program> programs(hosts.size());
    for (int rank = 0; rank < std::ssize(hosts); ++rank) programs[rank] = program_for(seed, rank);
    Board(hosts, programs, seed).run();
  }
}

TEST(Bulletin, NeedsOneMessageOnABranchForAPostThatAllMake) {
  constexpr int kSteps = 4;
  Program program;
  for (int step = 0; step < kSteps; ++step) {
    const std::string loss = concat("loss ", step);
    const std::string ballot = concat("ballot ", step);
    program.insert(program.end(),
                   {{kPost, loss, "loss", step}, {kRead, loss}, {kCast, ballot}, {kRead, ballot}});
  }
  for (unsigned seed = 0; seed < 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    const std::vector<int> hosts = hosts_for(seed);
    Board board(hosts, std::vector(hosts.size(), program), seed);
    board.run();
    EXPECT_EQ(board.ticks, 0);
    EXPECT_LE(board.most_on_a_branch, 2 * kSteps + 1);  // the first use is announced
  }
}

TEST(Bulletin, IsSilentInAGroupThatOnlyMakesCalls) {
  Board board({0, 0, 1}, std::vector(3, Program(5, {kCall})), 0);
  board.run();
  EXPECT_EQ(board.most_on_a_branch, 0);
}

TEST(Bulletin, AnswersSoonHoweverManyNotesAPeerClaimsToHavePosted) {
  const Membership membership{"0", true, 0, {{0, "a"}, {1, "a"}}};
  const Tree tree(membership);
  constexpr std::uint64_t kClaimed = 10'000;
  for (const Position& progress : {Position{0, kClaimed}, Position{1, 0}}) {
    int messages = 0;
    Bulletin bulletin(membership, tree, [&](std::span<const int>, const ControlMessage&) { ++messages; });
    bulletin.record(1, {{progress.calls, progress}, {{.rank = 1, .position = {0, kClaimed}, .key = 7}}});
    EXPECT_TRUE(bulletin.ask(bulletin.post("loss", 0, Blob())));
    EXPECT_LT(messages, 10);
  }
}

TEST(Bulletin, RefusesNotesOfAStrangerOrFromBeyondItsBranches) {
  const Membership membership{"0", true, 1, {{0, "a"}, {1, "a"}, {2, "b"}}};
  const Tree tree(membership);
  Bulletin bulletin(membership, tree, [](std::span<const int>, const ControlMessage&) {});
  EXPECT_THROW(bulletin.record(2, {}), MalformedRecord);
  EXPECT_THROW(bulletin.record(0, {{}, {{.rank = 3}}}), MalformedRecord);
}

}  // namespace
}  // namespace cgx::control
