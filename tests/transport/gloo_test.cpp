// Only Python can construct torch's Gloo backend. So these tests are a library, which run_gloo_test.py loads
// and gives a group for each rank.

#include "ops/transport/gloo.h"

#include <gtest/gtest.h>
#include <torch/library.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "tests/transport/suite.h"
#include "tests/transport/threads.h"

namespace cgx::transport {
namespace {

std::vector<c10::intrusive_ptr<c10d::ProcessGroup>> groups;

void run_on_gloo(const std::function<void(Gloo&, int, int)>& rank_main) {
  const auto size = static_cast<int>(groups.size());
  run_on_threads(size, [&](int rank) {
    Gloo gloo(groups[rank]->getBackend(at::kCPU), std::chrono::hours(1));
    rank_main(gloo, rank, size);
  });
}

TEST(Gloo, PassesTheSuite) {
  run_on_gloo([](Gloo& gloo, int rank, int size) { suite::exercise(gloo, rank, size); });
}

// Last, since it closes the connections.
TEST(Gloo, AbortEndsAWait) {
  run_on_gloo([](Gloo& gloo, int rank, int size) {
    if (rank != 0) return;
    std::byte never_sent{};
    const Message incoming[] = {{size - 1, &never_sent, 1}};
    const auto channel = gloo.open(0);
    channel->expect(incoming);
    const std::jthread aborter([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      gloo.abort();
    });
    EXPECT_THROW(channel->receive(), std::exception);
  });
}

std::int64_t run_tests(std::vector<c10::intrusive_ptr<c10d::ProcessGroup>> group_of_each_rank) {
  groups = std::move(group_of_each_rank);
  testing::InitGoogleTest();
  const int status = RUN_ALL_TESTS();
  groups.clear();
  return status;
}

}  // namespace

TORCH_LIBRARY(cgx_test, library) {
  library.def("run", run_tests);
}

}  // namespace cgx::transport
