// Ranks are threads here, around a store in memory that counts each one's traffic.

#include "environments/roll_call.h"

#include <gmock/gmock.h>

#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

#include "environments/messages.h"
#include "tests/launch/refusal.h"

namespace cgx::environments {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::Each;
using testing::HasSubstr;

struct Memory {
  std::mutex mutex;
  std::map<std::string, std::string> values;
  std::map<std::string, std::condition_variable> changed;
};

class Client final : public Store {
 public:
  explicit Client(Memory& memory) : memory_(memory) {}

  void set(const std::string& key, const std::string& value) override {
    update(key, value, [&](std::string& held) { held = value; });
  }
  void append(const std::string& key, const std::string& value) override {
    update(key, value, [&](std::string& held) { held += value; });
  }
  std::string claim(const std::string& key, const std::string& value) override {
    return received(update(key, value, [&](std::string& held) { held = held.empty() ? value : held; }));
  }
  std::int64_t add(const std::string& key, std::int64_t amount) override {
    return std::stoll(
        update(key, "", [&](std::string& held) { held = join(to_integer(held).value_or(0) + amount); }));
  }
  std::optional<std::string> get(const std::string& key, Duration patience) override {
    if (!dies_at.empty() && key.ends_with(dies_at)) throw StoreLost("dead");
    std::unique_lock lock(memory_.mutex);
    ++requests;
    const auto is_set = [&] { return memory_.values.contains(key); };
    if (!memory_.changed[key].wait_for(lock, patience, is_set)) return std::nullopt;
    return received(memory_.values[key]);
  }

  std::size_t requests = 0;
  std::size_t bytes = 0;
  std::string dies_at;  // the end of a key

 private:
  std::string received(const std::string& value) {
    bytes += value.size();
    return value;
  }

  template <typename Change>
  std::string update(const std::string& key, const std::string& value, const Change& change) {
    const std::lock_guard lock(memory_.mutex);
    ++requests;
    bytes += value.size();
    change(memory_.values[key]);
    memory_.changed[key].notify_all();
    return memory_.values[key];
  }

  Memory& memory_;
};

struct Process {
  Member member;
  Duration delay{0};
  std::string dies_at;
  // What came of it.
  std::string outcome;
  Roll roll;
  std::size_t requests = 0;
  std::size_t bytes = 0;
};

std::vector<Process> job(int world_size) {
  static int pid = 0;
  std::vector<Process> processes(world_size);
  for (int rank = 0; rank < world_size; ++rank) {
    Member& member = processes[rank].member;
    member.rank = rank;
    member.world_size = world_size;
    member.pid = ++pid;
    member.host = join("node", rank / 8);
    for (int index = 0; index < 8; ++index) member.gpus.push_back({index, join("GPU-", index)});
  }
  return processes;
}

std::vector<std::string> run(std::vector<Process>& processes, Memory& memory, Duration timeout = 60s,
                             bool store_is_reused = false) {
  RollCallOptions options;
  options.timeout = timeout;
  options.deadline = Clock::now() + timeout;
  options.store_is_reused = store_is_reused;
  options.hosts = {"node0", "node1.example.org"};
  options.log = [](const std::string&) {};
  options.expect = [](Duration) {};
  options.sleep = [](Duration duration) { std::this_thread::sleep_for(duration); };
  const auto attend = [&](Process& process) {
    std::this_thread::sleep_for(process.delay);
    Client client(memory);
    client.dies_at = process.dies_at;
    try {
      process.outcome = refusal_of([&] { process.roll = call_roll(client, process.member, options); });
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
    const auto verdict = encode(processes[0].roll.layout).size();
    int above_the_bound = 0;
    for (const Process& process : processes) {
      ASSERT_EQ(process.roll.layout, processes[0].roll.layout);
      above_the_bound += process.requests > 10 || process.bytes > verdict + 700 ? 1 : 0;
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
    change(processes[1].member);
    return run(processes);
  };
  EXPECT_THAT(with_second([](Member& member) { member.format_version = 9; }),
              Each(HasSubstr("packed format differ: 0 for rank 0 on node0; 9 for rank 8 on node1")));
  EXPECT_THAT(with_second([](Member& member) { member.world_size = 10; }),
              Each(HasSubstr("world sizes differ")));
  EXPECT_THAT(with_second([](Member& member) { member.rank = 0; }),
              Each(AllOf(HasSubstr("Rank 0 is claimed twice"), HasSubstr("node0"), HasSubstr("node1"))));
  EXPECT_THAT(with_second([](Member& member) { member.problem = "ill"; }),
              Each(HasSubstr("Rank 8 on node1 cannot take part: ill")));
}

TEST(RollCall, RefusesForeignBytesWhereverItReads) {
  Layout foreign;
  foreign.hosts = {"elsewhere"};
  foreign.seats.resize(2);
  for (const char* key : {"members", "first", "verdict", "outcome"}) {
    for (const std::string& bytes : {std::string("\x80\x04\x95 junk"), encode(foreign)}) {
      Memory memory;
      memory.values[join("cgx/0/", key)] = bytes;
      auto processes = job(2);
      EXPECT_THAT(run(processes, memory, 2s), Each(HasSubstr("its own MASTER_PORT"))) << key;
    }
  }
}

TEST(RollCall, AReusedStoreKeepsNothingOfEarlierAttempts) {
  Memory memory;
  std::string last_prefix;
  // Attempts that end at every stage, each followed by a whole one whose rank 0 comes last.
  for (const char* stage : {"", "door", "verdict", "outcome"}) {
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
