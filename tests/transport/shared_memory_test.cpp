#include "ops/transport/shared_memory.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include "tests/transport/suite.h"
#include "tests/transport/threads.h"

namespace cgx::transport {
namespace {

const std::string kName = "cgx-test-" + std::to_string(getpid());

// ThreadSanitizer cannot see that two mappings of one file are the same memory. It checks each rank's own.
void run_on_shared_memory(const std::vector<int>& ranks, bool may_spin,
                          const std::function<void(SharedMemory&, int)>& rank_main) {
  Threads::Network network;
  const auto size = static_cast<int>(ranks.size());
  run_on_threads(size, [&](int member) {
    const int rank = ranks[member];
    SharedMemory memory({kName, ranks, rank, suite::outbox_bytes(size), may_spin},
                        *Threads(network, rank).open(0));
    rank_main(memory, rank);
  });
}

TEST(Threads, PassesTheSuite) {
  Threads::Network network;
  run_on_threads(3, [&](int rank) {
    Threads transport(network, rank);
    suite::exercise(transport, rank, 3);
  });
}

TEST(SharedMemory, PassesTheSuite) {
  for (const bool may_spin : {false, true}) {
    run_on_shared_memory({0, 1, 2}, may_spin, [](SharedMemory& memory, int rank) {
      suite::exercise(memory, rank, 3, memory.outbox());
    });
  }
}

TEST(SharedMemory, IsUnavailableToAllIfOneRankCannotBeReached) {
  Threads::Network network;
  run_on_threads(3, [&](int rank) {
    const std::string name = rank == 2 ? kName + "-elsewhere" : kName;
    EXPECT_THROW(SharedMemory({name, {0, 1, 2}, rank, 4096}, *Threads(network, rank).open(0)),
                 SharedMemory::Unavailable);
  });
}

TEST(SharedMemory, AbortEndsAWait) {
  run_on_shared_memory({4, 7}, false, [](SharedMemory& memory, int rank) {
    std::byte never_sent{};
    const Message incoming[] = {{11 - rank, &never_sent, 1}};
    const auto channel = memory.open(0);
    channel->expect(incoming);
    const std::jthread aborter([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      memory.abort();
    });
    EXPECT_THROW(channel->receive(), std::runtime_error);
  });
}

TEST(SharedMemory, RefusesAMessageFromOutsideTheOutbox) {
  run_on_shared_memory({0, 1}, false, [](SharedMemory& memory, int rank) {
    const Message outgoing[] = {{1 - rank, memory.outbox() + suite::outbox_bytes(2) - 1, 2}};
    EXPECT_THROW(memory.open(0)->send(outgoing), std::runtime_error);
  });
}

}  // namespace
}  // namespace cgx::transport
