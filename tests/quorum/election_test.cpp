// Thousands of seeded jobs whose ranks die, freeze, return and are cut apart, also in the midst of an
// election.

#include "strategy/quorum/election.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <deque>
#include <random>
#include <set>

namespace cgx::strategy {
namespace {

using testing::ElementsAre;

struct Process {
  Process(int rank, int ranks, std::int64_t id) : voter({"job", rank, {{"host", rank}, id}}, ranks) {}

  Voter voter;
  Generation generation;  // that it trains in
  // The generation in which each of its steps was committed. The length is its mark.
  std::vector<std::int64_t> steps;
  int side = 0;  // of a cut
  bool is_alive = true;
  bool is_frozen = false;
  bool is_electing = false;
};

struct Died {};

// Runs in one thread. Whatever may happen between two messages happens within `ask`, other elections too.
class Job {
 public:
  Job(int ranks, unsigned seed) : random_(seed) {
    Generation first{0};
    for (int rank = 0; rank < ranks; ++rank) {
      at_door_.push_back(&processes_.emplace_back(rank, ranks, ++ids_));
      first.seats.push_back(at_door_.back()->voter.view().seat);
    }
    for (Process& each : processes_) {
      each.steps = {0};
      enter(each, first);
    }
  }

  Process& operator[](int rank) { return *at_door_[rank]; }
  int below(std::size_t limit) { return static_cast<int>(random_() % limit); }

  void strike() {
    const int rank = below(at_door_.size());
    Process& victim = *at_door_[rank];
    const int kind = below(6);
    if (kind == 0) victim.is_alive = false;
    if (kind == 1) victim.is_frozen = !victim.is_frozen && !victim.is_electing;
    if (kind == 2) std::ranges::for_each(at_door_, [&](Process* each) { each->side = below(2); });
    if (kind > 2) std::ranges::for_each(at_door_, [](Process* each) { each->side = 0; });
    if (kind > 2 && !victim.is_alive) start_again(rank);
  }

  void start_again(int rank) {
    Process& fresh = processes_.emplace_back(rank, static_cast<int>(at_door_.size()), ++ids_);
    at_door_[rank] = &fresh;
    fresh.voter.change([](View& own) { own.is_ready = true; });
    for (Process* each : at_door_) {
      if (!can_talk(fresh, *each)) continue;
      fresh.voter.learn(each->voter.view());
      each->voter.learn(fresh.voter.view());
    }
  }

  // Returns whether the process has a seat afterwards.
  bool regroup(Process& own, bool admits = true) {
    if (!own.is_alive || own.is_frozen || own.is_electing) return false;
    Wire wire(*this, own);
    own.is_electing = true;
    try {
      if (own.generation.exists()) {
        enter(own, elect(own.voter, wire, {own.generation.number, {}, admits}));
        own.is_alive &= own.voter.view().is_member();
      } else if (own.voter.view().is_member()) {
        enter(own, own.voter.view().generation);
      }
    } catch (const NoQuorum&) {
      own.is_alive = false;
    } catch (const Died&) {
      EXPECT_FALSE(own.is_alive);
    }
    own.is_electing = false;
    return own.is_alive && own.generation.exists();
  }

  // Every generation whose members are all in touch takes a step, which any of them may fail to commit.
  int train() {
    std::set<std::int64_t> trained;
    for (const auto& entry : chosen_) {
      const Generation& generation = entry.second;
      const std::int64_t number = generation.number;
      std::vector<Process*> members;
      std::vector<std::int64_t> marks;
      for (const int rank : generation.members()) {
        members.push_back(at_door_[rank]);
        marks.push_back(std::ssize(members.back()->steps));
      }
      const auto is_there = [&](Process* each) {
        return each->generation == generation && can_talk(*members[0], *each);
      };
      const std::optional<Healing> healing = plan_healing(marks, true);
      if (!healing || !std::ranges::all_of(members, is_there)) continue;
      const std::vector<std::int64_t> furthest = members[healing->source]->steps;
      for (Process* each : members) {
        EXPECT_LE(each->steps.size(), furthest.size()) << "a step that a member had committed is lost";
        if (each->steps.size() < furthest.size() && healing->is_needed) each->steps = furthest;
        EXPECT_EQ(each->steps, furthest) << "the members go on from different states";
        if (below(4) > 0) each->steps.push_back(number);
      }
      EXPECT_GE(number, std::exchange(last_to_train_, number)) << "two generations have gone on";
      trained.insert(number);
    }
    return static_cast<int>(trained.size());
  }

  int mishaps = 0;  // in a hundred messages

 private:
  class Wire final : public Network {
   public:
    Wire(Job& job, Process& own) : job_(job), own_(own) {}

    std::vector<View> ask(const std::vector<Call>& calls, const Request& request) override {
      std::vector<View> answers;
      for (const Call& call : calls) {
        meanwhile();
        if (!job_.can_talk(own_, job_[call.door.port])) continue;
        const std::optional<View> answer = job_[call.door.port].voter.answer(request);
        if (answer && job_.below(100) >= job_.mishaps) answers.push_back(*answer);
      }
      meanwhile();
      return answers;
    }

    void give_way() override { meanwhile(); }

   private:
    void meanwhile() {
      if (job_.below(100) < job_.mishaps) job_.strike();
      if (job_.below(100) < 3 * job_.mishaps) job_.regroup(job_[job_.below(job_.at_door_.size())]);
      if (!own_.is_alive) throw Died();  // NOLINT(hicpp-exception-baseclass)
    }

    Job& job_;
    Process& own_;
  };

  static bool can_talk(const Process& one, const Process& other) {
    return one.is_alive && other.is_alive && !one.is_frozen && !other.is_frozen && one.side == other.side;
  }

  void enter(Process& own, const Generation& generation) {
    EXPECT_EQ(chosen_.try_emplace(generation.number, generation).first->second, generation)
        << "generation " << generation.number << " has been elected twice";
    own.voter.adopt(own.generation = generation);
  }

  std::mt19937 random_;
  std::int64_t ids_ = 0;
  std::deque<Process> processes_;
  std::vector<Process*> at_door_;
  std::map<std::int64_t, Generation> chosen_;
  std::int64_t last_to_train_ = 0;
};

TEST(Election, NeverLetsTwoGenerationsGoOnOrLosesAStep) {
  int steps_after_a_fault = 0;
  for (unsigned seed = 0; seed < 3000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const int ranks = 2 + static_cast<int>(seed % 6);
    Job job(ranks, seed);
    for (int round = 0; round < 8; ++round) {
      job.strike();
      job.mishaps = job.below(3) * 4;
      job.regroup(job[job.below(ranks)], job.below(2) == 0);
      // Those that have not yet heard of the result have to ask for it.
      std::int64_t latest = 0;
      for (int rank = 0; rank < ranks; ++rank) latest = std::max(latest, job[rank].generation.number);
      for (int rank = 0; rank < ranks; ++rank) {
        if (job[rank].generation.number < latest) job.regroup(job[rank]);
      }
      steps_after_a_fault += job.train();
    }
  }
  EXPECT_GT(steps_after_a_fault, 5000);
}

TEST(Election, GoesToTheMajorityOrToTheHalfWithTheFirstRank) {
  for (int ranks = 1; ranks <= 6; ++ranks) {
    for (int sides = 0; sides < 1 << ranks; ++sides) {
      Job job(ranks, 0);
      for (int rank = 0; rank < ranks; ++rank) job[rank].side = sides >> rank & 1;
      for (int rank = ranks - 1; rank >= 0; --rank) {
        int size = 0;
        for (int other = 0; other < ranks; ++other) size += job[other].side == job[rank].side ? 1 : 0;
        const bool wins = 2 * size > ranks || (2 * size == ranks && job[0].side == job[rank].side);
        ASSERT_EQ(job.regroup(job[rank]), wins) << sides << " of " << ranks;
        ASSERT_TRUE(!wins || std::ssize(job[rank].generation.members()) == size);
      }
    }
  }
}

TEST(Election, CountsTheVoteOfARankThatLeaves) {
  Job job(3, 0);
  for (const int rank : {0, 1}) job[rank].voter.change([](View& own) { own.is_leaving = true; });
  ASSERT_TRUE(job.regroup(job[2]));
  EXPECT_THAT(job[2].generation.members(), ElementsAre(2));
}

TEST(Election, SeatsARankThatReturnsOnlyWhenAskedAndDoesNotCountItsVote) {
  Job job(3, 0);
  job[0].is_alive = false;
  job.start_again(0);
  ASSERT_TRUE(job.regroup(job[1], false));
  EXPECT_THAT(job[1].generation.members(), ElementsAre(1, 2));
  job[1].voter.learn(job[0].voter.view());
  ASSERT_TRUE(job.regroup(job[1], true));
  EXPECT_THAT(job[1].generation.members(), ElementsAre(0, 1, 2));

  Job halved(2, 0);
  halved[0].is_alive = false;
  halved.start_again(0);
  EXPECT_FALSE(halved.regroup(halved[1], true));
}

TEST(Voter, IgnoresAnotherJob) {
  Voter voter({"job", 0, {{}, 1}}, 2);
  EXPECT_FALSE(voter.answer({.sender = {"other", 1, {{}, 2}, {0, {{}, {}}}}}));
  EXPECT_FALSE(voter.answer({.sender = {"job", 2, {{}, 2}}}));
  EXPECT_FALSE(voter.answer({.sender = {"job", 1, {{}, 2}, {0, {{}}}}}));
  EXPECT_FALSE(voter.view().generation.exists());
}

TEST(Healing, SendsAStateOnlyIfAMemberLacksIt) {
  EXPECT_FALSE(plan_healing({0, 0}, true));
  EXPECT_FALSE(plan_healing({7, 7}, true).value_or(Healing{0, true}).is_needed);
  EXPECT_TRUE(plan_healing({7, 7}, false).value_or(Healing()).is_needed);
  EXPECT_EQ(plan_healing({0, 6, 7, 7}, true).value_or(Healing()).source, 2);
}

}  // namespace
}  // namespace cgx::strategy
