// The threaded parts of a group, with ranks as threads, so that ThreadSanitizer sees all of them at work.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <future>
#include <latch>

#include "base/hash.h"
#include "base/thread.h"
#include "ops/control/handshake.h"
#include "ops/control/monitor.h"
#include "ops/group/callback_pool.h"
#include "ops/group/worker.h"
#include "tests/launch/memory_store.h"

namespace cgx::group {
namespace {

using testing::HasSubstr;
using namespace std::chrono_literals;

constexpr int kRanks = 3;
// On one host, ranks 8 and 9 of so many hang below rank 0, and all their news passes through it.
constexpr int kRanksWithRelay = control::Tree::kFanOut + 2;

using ProcessPtr = std::shared_ptr<control::Process>;

struct Meeting : Memory {
  int ranks = kRanks;
};

control::Connections join(Meeting& store, int rank, control::Process& process,
                          const std::string& name = "0") {
  MemoryStore connection(store);
  control::Membership membership{name, name == "0", rank, {}};
  for (int each = 0; each < store.ranks; ++each) membership.members.push_back({each});
  return control::connect_members(connection, membership, "the same terms", 60s, process);
}

// One rank's part of a group.
class Member {
 public:
  struct Pending {
    std::uint64_t call;
    std::future<std::string> error;  // empty on success
  };

  Member(Meeting& store, int rank, const ProcessPtr& process = std::make_shared<control::Process>(),
         const std::string& name = "0")
      : Member(join(store, rank, *process, name), process) {}

  Pending submit(
      const std::string& text, std::function<void()> body = [] {}) {
    auto task = std::make_unique<Task>(*this, std::move(body));
    std::future<std::string> error = task->outcome->get_future();
    return {worker.submit({.text = text, .signature = hash_of(text)}, 60s, std::move(task)),
            std::move(error)};
  }

  // Adds up all ranks' `value`, in place.
  Pending sum(std::byte& value) {
    auto task = std::make_unique<Task>(*this, nullptr);
    task->body = [&value, self = task.get()] { value = self->result.at(0); };
    task->outputs = {{&value, 1}};
    std::future<std::string> error = task->outcome->get_future();
    const auto add = [](std::span<std::byte> into, std::span<const std::byte> from) {
      into[0] = static_cast<std::byte>(static_cast<int>(into[0]) + static_cast<int>(from[0]));
    };
    return {worker.submit({.text = "sum", .signature = 2, .fold = add}, 60s, std::move(task)),
            std::move(error)};
  }

  std::string call(
      const std::string& text, std::function<void()> body = [] {}) {
    try {
      Pending pending = submit(text, std::move(body));
      worker.await(pending.call);
      return pending.error.get();
    } catch (const control::Fault& fault) {
      return fault.what();
    }
  }

  std::latch aborted{1};
  const std::shared_ptr<control::Monitor> monitor;
  CallbackPool callbacks;
  Worker worker;

 private:
  struct Task final : Worker::Task {
    Task(Member& member, std::function<void()> body) : member(member), body(std::move(body)) {}

    void run() override { body(); }
    Blob read_values() override { return {outputs[0].begin(), outputs[0].end()}; }
    bool can_fail_cleanly(const std::exception& /*error*/) const override { return true; }

    void complete(std::exception_ptr error) override {
      std::string message;
      try {
        if (error) std::rethrow_exception(error);
      } catch (const std::exception& thrown) {
        message = thrown.what();
      }
      member.callbacks.run([outcome = outcome, message] { outcome->set_value(message); });
    }

    Member& member;
    std::function<void()> body;
    const std::shared_ptr<std::promise<std::string>> outcome = std::make_shared<std::promise<std::string>>();
  };

  Member(control::Connections connections, const ProcessPtr& process)
      : monitor(std::make_shared<control::Monitor>(std::move(connections.membership),
                                                   std::move(connections.sockets), process,
                                                   control::Monitor::Options{true, 3s})),
        worker(monitor) {
    monitor->start([this] { aborted.count_down(); });
  }
};

void on_ranks(int ranks, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) threads.emplace_back(body, rank);
}

void on_ranks(const std::function<void(int)>& body) {
  on_ranks(kRanks, body);
}

TEST(Control, TasksRunOneAtATimeAndInOrderWhoeverRunsThem) {
  Meeting store;
  on_ranks([&](int rank) {
    Member member(store, rank);
    int next = 0;
    std::vector<Member::Pending> pending;
    for (int call = 0; call < 600; ++call) {
      pending.push_back(member.submit("call " + std::to_string(call), [&, call] {
        EXPECT_EQ(next++, call);
        member.worker.upcoming();
      }));
      if (call % (1 + 3 * rank) == 0) member.worker.await(pending.back().call);
    }
    member.worker.drain();
    EXPECT_EQ(next, 600);
    for (Member::Pending& each : pending) EXPECT_EQ(each.error.get(), "");
  });
}

TEST(Control, SeveralThreadsCallAtOnce) {
  Meeting store;
  on_ranks([&](int rank) {
    Member member(store, rank);
    int runs = 0;
    on_ranks([&](int /*thread*/) {
      for (int call = 0; call < 100; ++call) EXPECT_EQ(member.call("same", [&] { ++runs; }), "");
    });
    EXPECT_EQ(runs, 100 * kRanks);
  });
}

TEST(Control, CallsThatDifferNeverRun) {
  Meeting store;
  on_ranks([&](int rank) {
    Member member(store, rank);
    EXPECT_THAT(member.call(rank == 1 ? "odd" : "usual", [] { ADD_FAILURE(); }), HasSubstr("): odd"));
    EXPECT_THAT(member.call("later"), HasSubstr("different calls"));
    member.aborted.wait();
  });
}

TEST(Control, CallsAreComparedByTheirSignaturesAndNotTheirTexts) {
  Meeting store;
  std::latch agreed(kRanks);
  on_ranks([&](int rank) {
    Member member(store, rank);
    const auto agree_on = [&](const control::Call& call) {
      member.monitor->await_agreement({call.text, 60s, member.monitor->announce(call)});
    };
    agree_on({.text = concat("as rank ", rank, " puts it"), .signature = 1});
    agreed.arrive_and_wait();
    EXPECT_THAT([&] { agree_on({.text = "alike", .signature = rank == 1 ? 2U : 3U}); },
                testing::Throws<control::Fault>(
                    testing::Field(&control::Fault::kind, control::FaultKind::kMismatch)));
  });
}

TEST(Control, AnErrorBreaksTheGroupUnlessEveryRankHasIt) {
  Meeting store;
  on_ranks([&](int rank) {
    Member member(store, rank);
    EXPECT_EQ(member.call("first", [] { throw std::runtime_error("unsupported"); }), "unsupported");
    const std::string error = member.call("second", [&] {
      if (rank == 2) member.monitor->raise("rank 2 gave up");
      member.aborted.wait();
      throw std::runtime_error("the transport was aborted");
    });
    EXPECT_THAT(error, HasSubstr("rank 2 gave up"));
  });
}

TEST(Control, APeerThatDiesFreezesOrGarblesIsNamed) {
  for (const std::string fate : {"died", "is frozen", "sent a malformed"}) {
    Meeting store;
    std::latch told(kRanks);
    on_ranks([&](int rank) {
      if (rank == 1) {
        control::Process process;
        control::Connections connections = join(store, rank, process);
        if (fate == "died") connections.sockets = {};
        if (fate == "sent a malformed") connections.sockets.links[0].write(std::string(100, '\xff'));
        return told.arrive_and_wait();
      }
      Member member(store, rank);
      EXPECT_THAT(member.call("barrier"), testing::ContainsRegex("rank 1 \\(.*\\) " + fate));
      told.arrive_and_wait();
    });
  }
}

TEST(Control, ADeadlockAcrossGroupsIsFound) {
  std::array<Meeting, 3> stores;
  on_ranks([&](int rank) {
    const auto process = std::make_shared<control::Process>();
    Member world(stores[0], rank, process);
    Member other(stores[1], rank, process, "1");
    std::string error;
    try {
      error = rank == 0 ? world.call("barrier") : rank == 1 ? other.call("barrier") : "";
      if (rank == 2) join(stores[2], rank, *process, "2");
    } catch (const std::runtime_error& thrown) {
      error = thrown.what();
    }
    EXPECT_THAT(error, HasSubstr("the ranks wait for each other"));
  });
}

TEST(Control, RanksLeaveInAnyOrderWithCallsInFlight) {
  for (int round = 0; round < 10; ++round) {
    Meeting store;
    store.ranks = round % 2 == 0 ? kRanks : kRanksWithRelay;
    on_ranks(store.ranks, [&](int rank) {
      std::future<std::string> error;
      {
        Member member(store, rank);
        for (int call = 0; call < 5; ++call) error = member.submit("call").error;
      }
      EXPECT_EQ(error.get(), "");
    });
  }
}

// Its peers hang up on a rank that says goodbye, and it may still be there to notice.
TEST(Control, ARankThatLeavesGivesNobodyOutForDead) {
  for (int round = 0; round < 100; ++round) {
    Meeting store;
    store.ranks = kRanksWithRelay;
    const int leaver = round % 2 == 0 ? 0 : round % store.ranks;
    std::latch left(1);
    std::latch checked(store.ranks - 1);
    on_ranks(store.ranks, [&](int rank) {
      const auto process = std::make_shared<control::Process>();
      Member member(store, rank, process);
      EXPECT_EQ(member.call("barrier"), "");
      if (rank == leaver) {
        member.monitor->leave();
        return left.count_down();
      }
      left.wait();
      const control::Cause cause = process->check_members({}, true).value_or(control::Cause{});
      EXPECT_NE(cause.kind, control::FaultKind::kDied) << cause.text;
      checked.arrive_and_wait();
    });
  }
}

TEST(Control, CarriedCallsSeeTheResultsOfEarlierOnesAndHoldUpNoOthers) {
  Meeting store;
  store.ranks = kRanksWithRelay;
  on_ranks(store.ranks, [&](int rank) {
    Member member(store, rank);
    for (int round = 0; round < 20; ++round) {
      std::byte twice{1};
      std::byte once{2};
      std::latch submitted(1);
      member.submit("bucket", [&] {
        submitted.wait();
        poll_until(Deadline(60s), [&] { return member.worker.upcoming() != nullptr; });
        EXPECT_EQ(once, std::byte{2 * kRanksWithRelay});
      });
      member.sum(once);
      member.submit("next bucket");
      member.sum(twice);
      member.sum(twice);
      submitted.count_down();
      member.worker.drain();
      EXPECT_EQ(twice, std::byte{kRanksWithRelay * kRanksWithRelay});
    }
  });
}

TEST(Control, ALostRankIsNamedToAllWhereverItIsInTheTree) {
  const auto lose = [](int victim, const std::string& fate) {
    Meeting store;
    store.ranks = kRanksWithRelay;
    std::latch told(store.ranks);
    on_ranks(store.ranks, [&](int rank) {
      if (rank == victim) {
        control::Process process;
        control::Connections connections = join(store, rank, process);
        if (fate == "died") connections.sockets = {};
        return told.arrive_and_wait();
      }
      Member member(store, rank);
      EXPECT_THAT(member.call("barrier"),
                  testing::ContainsRegex(concat(": rank ", victim, " \\([^)]*\\) ", fate)));
      told.arrive_and_wait();
    });
  };
  std::vector<std::jthread> cases;
  for (const int victim : {0, kRanksWithRelay - 1}) {
    for (const char* fate : {"died", "is frozen"}) cases.emplace_back(lose, victim, fate);
  }
}

TEST(Control, ADeadlockOfRanksThatAreNotConnectedIsFound) {
  std::array<Meeting, 2> stores;
  for (Meeting& store : stores) store.ranks = kRanksWithRelay;
  on_ranks(kRanksWithRelay, [&](int rank) {
    const auto process = std::make_shared<control::Process>();
    Member world(stores[0], rank, process);
    Member other(stores[1], rank, process, "1");
    const bool is_involved = rank == 1 || rank == kRanksWithRelay - 1;
    if (!is_involved) other.submit("barrier");
    const std::string error = (rank == 1 ? other : world).call("barrier");
    EXPECT_THAT(error, testing::ContainsRegex("wait for each other:\n  rank 1 [^\n]*\n  rank 9 "));
  });
}

TEST(AbandonableThread, GivesUpOnAJobThatIsStuck) {
  AbandonableThread errands;
  int runs = 0;
  errands.run([&] { ++runs; });
  EXPECT_THROW(errands.run([] { throw std::invalid_argument("refused"); }), std::invalid_argument);
  const auto released = std::make_shared<std::latch>(1);
  const auto stuck = [&errands, released] {
    errands.abort();
    released->wait();
  };
  EXPECT_THROW(errands.run(stuck), std::runtime_error);
  EXPECT_THROW(errands.run([&] { ++runs; }), std::runtime_error);
  EXPECT_EQ(runs, 1);
  released->count_down();
}

TEST(CallbackPool, AJobMayWaitForLaterOnes) {
  constexpr int kJobs = 20;
  std::latch all_running(kJobs);
  std::atomic<int> finished = 0;
  CallbackPool pool;
  for (int job = 0; job < kJobs; ++job) {
    pool.run([&] {
      all_running.arrive_and_wait();
      ++finished;
    });
  }
  pool.stop();
  EXPECT_EQ(finished, kJobs);
}

TEST(CallbackPool, RunsJobsThatComeDuringAndAfterAStop) {
  constexpr int kJobs = 200;  // more than it has threads
  int finished = 0;
  CallbackPool pool;
  const auto run_one_by_one = [&] {
    for (int job = 0; job < kJobs; ++job) {
      const auto done = std::make_shared<std::promise<void>>();
      pool.run([done] { done->set_value(); });
      if (done->get_future().wait_for(10s) != std::future_status::ready) return;
      ++finished;
      std::this_thread::sleep_for(1ms);  // lets the job's thread end
    }
  };
  pool.run(run_one_by_one);
  pool.stop();
  run_one_by_one();
  EXPECT_EQ(finished, 2 * kJobs);
}

}  // namespace
}  // namespace cgx::group
