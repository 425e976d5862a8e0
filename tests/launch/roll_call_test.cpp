// Ranks are threads here, around a store in memory that counts each one's traffic.

#include "environments/roll_call.h"

#include <gmock/gmock.h>

#include <thread>

#include "base/record.h"
#include "tests/launch/memory_store.h"
#include "tests/launch/refusal.h"

namespace cgx::environments {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::Each;
using testing::HasSubstr;

struct Process {
  Report report;
  Duration delay{0};
  std::string dies_at;
  // What came of it.
  std::string outcome;
  RollCallResult roll;
  std::size_t requests = 0;
  std::size_t bytes = 0;
};

std::vector<Process> job(int world_size) {
  static int pid = 0;
  std::vector<Process> processes(world_size);
  for (int rank = 0; rank < world_size; ++rank) {
    Report& report = processes[rank].report;
    report.rank = rank;
    report.world_size = world_size;
    report.pid = ++pid;
    report.host = concat("node", rank / 8);
    for (int index = 0; index < 8; ++index) report.gpus.push_back({index, concat("GPU-", index)});
  }
  return processes;
}

std::vector<std::string> run(std::vector<Process>& processes, Memory& memory, Duration timeout = 60s,
                             bool store_is_reused = false) {
  const RollCallOptions options{.deadline = Deadline(timeout),
                                .store_is_reused = store_is_reused,
                                .hosts = {"node0", "node1.example.org"}};
  const auto attend = [&](Process& process) {
    std::this_thread::sleep_for(process.delay);
    MemoryStore client(memory);
    Progress progress;
    client.dies_at = process.dies_at;
    try {
      process.outcome =
          refusal_of([&] { process.roll = call_roll(client, process.report, options, progress); });
    } catch (const StoreLost&) {
      process.outcome = "dead";
    }
    process.requests = client.requests;
    process.bytes = client.bytes;
  };
  std::vector<std::thread> threads;
  threads.reserve(processes.size());
  for (Process& process : processes) threads.emplace_back(attend, std::ref(process));
  for (auto& thread : threads) thread.join();

  std::vector<std::string> outcomes;
  for (const Process& process : processes) {
    if (process.outcome != "dead") outcomes.push_back(process.outcome);
  }
  return outcomes;
}

std::vector<std::string> run(std::vector<Process> processes, Duration timeout = 60s) {
  Memory memory;
  return run(processes, memory, timeout);
}

TEST(RollCall, TrafficPerRankIsConstantBeyondTheVerdict) {
  for (const int world_size : {8, 512}) {
    Memory memory;
    auto processes = job(world_size);
    ASSERT_THAT(run(processes, memory), Each("accepted"));
    const auto verdict = to_record<Verdict>(processes[0].roll.layout).size();
    int above_the_bound = 0;
    for (const Process& process : processes) {
      ASSERT_EQ(process.roll.layout, processes[0].roll.layout);
      above_the_bound +=
          process.requests > 10 || process.bytes > verdict + 6 * to_record(process.report).size() ? 1 : 0;
    }
    EXPECT_LE(above_the_bound, 2);  // the first, which polls, and the last, which reads the list
    EXPECT_EQ(processes[0].roll.layout.hosts.size(), world_size / 8);
  }
}

TEST(RollCall, NamesWhoIsAbsent) {
  auto processes = job(12);
  processes.resize(8);
  processes.erase(processes.begin());
  EXPECT_THAT(run(processes, 1s),
              Each(AllOf(HasSubstr("ranks 0, 8-11 of 12"), HasSubstr("nobody from node1"))));
}

TEST(RollCall, NamesWhoDiedAfterArriving) {
  auto processes = job(3);
  processes[1].dies_at = "verdict";
  processes[2].delay = 200ms;
  EXPECT_THAT(run(processes, 1s), Each(HasSubstr("Lost during the roll call: rank 1 on node0")));
}

TEST(RollCall, RefusesDisagreementWithoutWaitingForTheRest) {
  const auto with_second = [](const auto& change) {
    auto processes = job(9);
    processes = {processes[0], processes[8]};
    change(processes[1].report);
    return run(processes);
  };
  EXPECT_THAT(with_second([](Report& report) { report.format_version = 9; }),
              Each(HasSubstr("packed format differ: 0 for rank 0 on node0; 9 for rank 8 on node1")));
  EXPECT_THAT(with_second([](Report& report) { report.world_size = 10; }),
              Each(HasSubstr("world sizes differ")));
  EXPECT_THAT(with_second([](Report& report) { report.rank = 0; }),
              Each(AllOf(HasSubstr("Rank 0 is claimed twice"), HasSubstr("node0"), HasSubstr("node1"))));
  EXPECT_THAT(with_second([](Report& report) { report.problem = "ill"; }),
              Each(HasSubstr("Rank 8 on node1 cannot take part: ill")));
}

TEST(RollCall, RefusesForeignBytesWhereverItReads) {
  JobLayout foreign;
  foreign.hosts = {"elsewhere"};
  foreign.placements.resize(2);
  for (const char* key : {"reports", "first", "verdict", "outcome"}) {
    for (const std::string& bytes : {std::string("\x80\x04\x95 junk"), to_record<Verdict>(foreign)}) {
      Memory memory;
      memory.values[concat("cgx/0/", key)] = bytes;
      auto processes = job(2);
      EXPECT_THAT(run(processes, memory, 2s), Each(HasSubstr("its own MASTER_PORT"))) << key;
    }
  }
}

TEST(RollCall, AReusedStoreKeepsNothingOfEarlierAttempts) {
  Memory memory;
  std::string last_prefix;
  // Attempts that end at every stage, each followed by a whole one whose rank 0 comes last.
  for (const char* stage : {"", "round", "verdict", "outcome"}) {
    auto broken = job(3);
    for (Process& process : broken) process.dies_at = *stage != '\0' ? stage : "nowhere";
    run(broken, memory, 300ms, true);

    auto processes = job(4);
    processes[0].delay = 100ms;
    ASSERT_THAT(run(processes, memory, 60s, true), Each("accepted")) << stage;
    EXPECT_NE(processes[0].roll.prefix, last_prefix);
    last_prefix = processes[0].roll.prefix;
    for (const Process& process : processes) EXPECT_EQ(process.roll.prefix, last_prefix);
  }
}

}  // namespace
}  // namespace cgx::environments
