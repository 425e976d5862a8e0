// Every rank runs these tests under Open MPI's mpirun, in the same order.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>
#include <ctime>
#include <numeric>
#include <thread>

#include "base/hash.h"
#include "ops/transport/mpi/mpi.h"
#include "tests/transport/suite.h"

// Gives each rank another std::hash, as the standard libraries of different hosts may.
std::size_t std::_Hash_bytes(const void* ptr, std::size_t len, std::size_t seed) {
  return cgx::hash_of({static_cast<const char*>(ptr), len}, seed + getpid());
}

namespace cgx::transport {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using testing::ThrowsMessage;

int from_mpirun(const char* variable) {
  const char* value = std::getenv(variable);
  if (value == nullptr) throw std::runtime_error("start this test with mpirun");
  return std::stoi(value);
}

const int kRank = from_mpirun("OMPI_COMM_WORLD_RANK");
const int kSize = from_mpirun("OMPI_COMM_WORLD_SIZE");

std::vector<int> everyone() {
  std::vector<int> ranks(kSize);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

MpiGroup group_of(const std::vector<int>& members, const std::string& name) {
  return {.rank = kRank, .world_size = kSize, .members = members, .name = name, .timeout = 60s};
}

template <typename Values>
Message message_of(int peer, Values& values) {
  const auto bytes = std::as_writable_bytes(std::span(values));
  return {peer, bytes.data(), bytes.size()};
}

void exchange(Channel& channel, const std::vector<Message>& incoming, const std::vector<Message>& outgoing) {
  channel.expect(incoming);
  channel.send(outgoing);
  channel.receive();
  channel.release();
  channel.flush();
}

// Passes values round the members; they tell the group, the round and the sender.
void check_ring(const std::vector<int>& members, int label) {
  const int size = static_cast<int>(members.size());
  const int own = static_cast<int>(std::find(members.begin(), members.end(), kRank) - members.begin());
  if (own == size) return;
  const int previous = (own + size - 1) % size;
  const auto transport = load_mpi().connect(group_of(members, "ring " + std::to_string(label)));
  const auto channel = transport->open(0);
  for (int round = 0; round < 18; ++round) {
    const auto values_of = [&](int rank) {
      return std::vector<int>(1 << round, label * 10000 + round * 100 + rank);
    };
    std::vector<int> outgoing = values_of(kRank);
    std::vector<int> incoming(outgoing.size());
    exchange(*channel, {message_of(previous, incoming)}, {message_of((own + 1) % size, outgoing)});
    EXPECT_TRUE(incoming == values_of(members[previous])) << "group " << label << ", round " << round;
  }
}

class Mpi : public testing::Test {
  void SetUp() override { load_mpi().start(kRank, kSize, 60s); }
};

TEST_F(Mpi, PassesTheSuite) {
  suite::exercise(*load_mpi().connect(group_of(everyone(), "suite")), kRank, kSize);
}

TEST_F(Mpi, PassesTheSuiteInASubgroupOfAnotherOrder) {
  if (kRank != 0 && kRank != 2) return;
  suite::exercise(*load_mpi().connect(group_of({2, 0}, "suite")), kRank == 2 ? 0 : 1, 2);
}

TEST_F(Mpi, OverlappingGroupsConnectAndRunAtOnceInAnyOrder) {
  const std::vector<std::vector<int>> groups = {everyone(), everyone(), {0, 2}, {2, 1}, {2, 0, 1}, {0, 2}};
  std::vector<std::jthread> threads;
  for (std::size_t turn = 0; turn < groups.size(); ++turn) {
    const int label = static_cast<int>((turn + kRank) % groups.size());
    threads.emplace_back(check_ring, groups[label], label);
    std::this_thread::sleep_for(5ms);
  }
}

TEST_F(Mpi, ANameServesAgainAfterItsGroupHasEnded) {
  for (int generation = 0; generation < 3; ++generation) check_ring(everyone(), 7);
}

TEST_F(Mpi, BroadcastGivesEveryRankTheTextOfRankZero) {
  for (const std::string& text : {std::string("head:29500"), std::string(), std::string(1 << 20, '\0')}) {
    EXPECT_TRUE(load_mpi().broadcast(kRank == 0 ? text : "ignored", kRank, kSize, 60s) == text);
  }
}

TEST_F(Mpi, AMessageOfTheWrongSizeIsAnError) {
  const auto transport = load_mpi().connect(group_of(everyone(), "sizes"));
  for (const int sent : {3, 5}) {
    const auto channel = transport->open(sent);
    std::vector<char> bytes(kRank == 0 ? sent : 4);
    if (kRank == 0) exchange(*channel, {}, {message_of(1, bytes)});
    if (kRank != 1) continue;
    EXPECT_THAT(
        [&] { exchange(*channel, {message_of(0, bytes)}, {}); },
        ThrowsMessage<std::runtime_error>(HasSubstr(sent == 3 ? "rank 0 sent 3 bytes" : "from rank 0")));
  }
}

TEST_F(Mpi, AnIdleWaitLeavesTheCoreFreeAndEndsAtAbort) {
  const auto transport = load_mpi().connect(group_of(everyone(), "idle"));
  const auto channel = transport->open(0);
  std::vector<char> bytes(8);
  const std::jthread aborter([&] {
    std::this_thread::sleep_for(1s);
    transport->abort();
  });
  const std::clock_t began = std::clock();
  EXPECT_THAT([&] { exchange(*channel, {message_of((kRank + 1) % kSize, bytes)}, {}); },
              ThrowsMessage<std::runtime_error>(HasSubstr("aborted")));
  EXPECT_LT(std::clock() - began, CLOCKS_PER_SEC / 4);
}

TEST_F(Mpi, ASendThatNobodyTakesHarmsNeitherOtherGroupsNorTheExit) {
  static std::vector<char> bytes(1 << 22);
  {
    const auto transport = load_mpi().connect(group_of(everyone(), "abandoned"));
    const auto channel = transport->open(0);
    channel->send(std::vector{message_of((kRank + 1) % kSize, bytes)});
    transport->abort();
    EXPECT_THROW(channel->flush(), std::runtime_error);
  }
  check_ring(everyone(), 8);
}

TEST_F(Mpi, AnAbsentMemberIsNamed) {
  if (kRank == 0) {
    MpiGroup group = group_of({0, 1}, "half");
    group.timeout = 300ms;
    EXPECT_THAT([&] { load_mpi().connect(group); },
                ThrowsMessage<std::runtime_error>(HasSubstr("after 0.3 s waiting for rank 1")));
    group.timeout = 60s;
    group.cancelled = [polls = 0]() mutable { return ++polls > 10; };
    EXPECT_THAT([&] { load_mpi().connect(group); }, ThrowsMessage<std::runtime_error>(HasSubstr("aborted")));
  }
  check_ring(everyone(), 9);
}

TEST_F(Mpi, AnotherWorldIsRefused) {
  const auto refusal = ThrowsMessage<std::runtime_error>(HasSubstr("MPI's world is not torch's"));
  EXPECT_THAT([] { load_mpi().start(kRank, kSize + 1, 60s); }, refusal);
  EXPECT_THAT([] { load_mpi().start((kRank + 1) % kSize, kSize, 60s); }, refusal);
  EXPECT_THROW(load_mpi().connect(group_of({kRank, kSize}, "outside")), std::runtime_error);
  EXPECT_THROW(load_mpi().connect(group_of({(kRank + 1) % kSize}, "others")), std::runtime_error);
}

TEST_F(Mpi, CarriesAHugeMessage) {
  const auto transport = load_mpi().connect(group_of({0, 1}, "huge"));
  const auto channel = transport->open(0);
  std::vector<std::uint32_t> values((std::size_t{1} << 29) + 3);
  if (kRank == 0) {
    std::iota(values.begin(), values.end(), 0);
    exchange(*channel, {}, {message_of(1, values)});
  } else {
    exchange(*channel, {message_of(0, values)}, {});
    std::uint32_t next = 0;
    EXPECT_TRUE(
        std::all_of(values.begin(), values.end(), [&](std::uint32_t value) { return value == next++; }));
  }
}

}  // namespace
}  // namespace cgx::transport
