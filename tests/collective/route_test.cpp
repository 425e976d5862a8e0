// The table of routes.

#include "ops/group/route.h"

#include <gtest/gtest.h>

#include <array>
#include <string>

namespace cgx::group {
namespace {

using enum Traffic::Class;

constexpr bool kCpu = false;
constexpr bool kGpu = true;
constexpr bool kAsksForMpi = true;
constexpr Hardware kOneHost{.one_host = true};
constexpr Hardware kHosts{.one_host = false};
constexpr Hardware kNvLinkHost{.one_host = true, .nvlink = NvLink::kWithinHosts};
constexpr Hardware kNvLinkHosts{.one_host = false, .nvlink = NvLink::kWithinHosts};
constexpr Hardware kNvLinkRack{.one_host = false, .nvlink = NvLink::kAll};

Config with(Communicator within, Communicator between, std::optional<bool> intra = {},
            bool share_gpu = false) {
  Config config;
  config.within_host = within;
  config.between_hosts = between;
  config.compress_within_host = intra;
  config.share_gpu = share_gpu;
  return config;
}

const Config kDefaults;
const Config kIntra0 = with({}, {}, false);
const Config kIntra1 = with({}, {}, true);
const Config kSharedGpu = with({}, {}, {}, true);
const Config kInnerMpi = with(Communicator::kMpi, {});
const Config kCrossMpi = with({}, Communicator::kMpi);
const Config kShmAndMpi = with(Communicator::kSharedMemory, Communicator::kMpi);
const Config kMpiAndNccl = with(Communicator::kMpi, Communicator::kNccl);

// The links within and between hosts, and then what is done to the values.
std::string spell(const Route& route) {
  constexpr std::array kLinks = {"shm", "gloo", "mpi", "nccl"};
  const char* const values = !route.pipelined     ? "backend"
                             : !route.compressed  ? "exact"
                             : route.packs_offers ? "compressed, offers too"
                                                  : "compressed";
  return std::string(kLinks.at(static_cast<int>(route.within_host))) + " " +
         kLinks.at(static_cast<int>(route.between_hosts)) + " " + values;
}

struct Row {
  Traffic traffic;
  Config config;
  Hardware hardware;
  const char* route;
};

const Row kTable[] = {
    {{kOther, kCpu}, kDefaults, kOneHost, "gloo gloo backend"},
    {{kOther, kCpu}, kCrossMpi, kHosts, "gloo gloo backend"},
    {{kBeyondNccl, kCpu}, kDefaults, kHosts, "gloo gloo backend"},
    {{kPlainSum, kCpu}, kDefaults, kOneHost, "shm shm exact"},
    {{kPlainSum, kCpu}, kInnerMpi, kOneHost, "shm shm exact"},
    {{kPlainSum, kCpu}, kDefaults, kHosts, "gloo gloo backend"},
    {{kExact, kCpu}, kDefaults, kHosts, "shm gloo exact"},
    {{kCompressed, kCpu}, kDefaults, kOneHost, "shm shm compressed"},
    {{kCompressed, kCpu}, kIntra0, kOneHost, "shm shm exact"},
    {{kCompressed, kCpu}, kDefaults, kHosts, "shm gloo compressed"},
    {{kCompressed, kCpu}, kIntra0, kHosts, "shm gloo compressed"},
    {{kCompressed, kCpu}, kIntra1, kHosts, "shm gloo compressed, offers too"},
    {{kCompressed, kCpu, kAsksForMpi}, kDefaults, kOneHost, "mpi mpi compressed"},
    {{kCompressed, kCpu, kAsksForMpi}, kDefaults, kHosts, "shm mpi compressed"},
    {{kCompressed, kCpu}, kInnerMpi, kHosts, "mpi mpi compressed"},
    {{kCompressed, kCpu}, kCrossMpi, kOneHost, "mpi mpi compressed"},
    {{kCompressed, kCpu}, kShmAndMpi, kOneHost, "shm shm compressed"},
    {{kCompressed, kCpu}, kShmAndMpi, kHosts, "shm mpi compressed"},
    {{kCompressed, kCpu}, kMpiAndNccl, kHosts, "mpi gloo compressed"},

    {{kOther, kGpu}, kDefaults, kHosts, "nccl nccl backend"},
    {{kOther, kGpu}, kCrossMpi, kHosts, "nccl nccl backend"},
    {{kOther, kGpu}, kSharedGpu, kOneHost, "gloo gloo backend"},
    {{kBeyondNccl, kGpu}, kDefaults, kHosts, "gloo gloo backend"},
    {{kPlainSum, kGpu}, kDefaults, kOneHost, "nccl nccl backend"},
    {{kExact, kGpu}, kSharedGpu, kOneHost, "gloo gloo exact"},
    {{kExact, kGpu, kAsksForMpi}, kDefaults, kHosts, "mpi mpi exact"},
    {{kCompressed, kGpu}, kDefaults, kOneHost, "nccl nccl compressed"},
    {{kCompressed, kGpu}, kIntra0, kOneHost, "nccl nccl backend"},
    {{kCompressed, kGpu}, kDefaults, kHosts, "nccl nccl compressed, offers too"},
    {{kCompressed, kGpu}, kIntra0, kHosts, "nccl nccl compressed"},
    {{kExact, kGpu}, kDefaults, kOneHost, "nccl nccl backend"},
    {{kExact, kGpu}, kIntra1, kHosts, "nccl nccl backend"},
    {{kCompressed, kGpu}, kDefaults, kNvLinkHost, "nccl nccl backend"},
    {{kCompressed, kGpu}, kIntra1, kNvLinkHost, "nccl nccl compressed"},
    {{kCompressed, kGpu}, kDefaults, kNvLinkHosts, "nccl nccl compressed"},
    {{kCompressed, kGpu}, kIntra1, kNvLinkHosts, "nccl nccl compressed, offers too"},
    {{kCompressed, kGpu}, kDefaults, kNvLinkRack, "nccl nccl backend"},
    {{kCompressed, kGpu}, kIntra1, kNvLinkRack, "nccl nccl compressed, offers too"},
    {{kCompressed, kGpu, kAsksForMpi}, kDefaults, kNvLinkHost, "mpi mpi compressed"},
    {{kCompressed, kGpu}, kSharedGpu, kOneHost, "gloo gloo compressed"},
    {{kCompressed, kGpu, kAsksForMpi}, kDefaults, kHosts, "mpi mpi compressed, offers too"},
    {{kCompressed, kGpu}, kMpiAndNccl, kOneHost, "mpi mpi compressed"},
    {{kCompressed, kGpu}, kMpiAndNccl, kHosts, "nccl nccl compressed, offers too"},
};

TEST(Route, IsAsTheTableSays) {
  for (const Row& row : kTable) {
    const Route route = choose_route(row.traffic, row.config, row.hardware);
    EXPECT_EQ(spell(route), row.route) << "row " << &row - kTable;
    EXPECT_EQ(route.on_gpu, row.traffic.on_gpu);
  }
}

TEST(Route, ARowForEachRankIsCarriedInAGroupOfAnySize) {
  constexpr std::size_t kRowBytes = 32 * sizeof(double);
  for (const int ranks : {2, 64, 1024, 8192}) {
    for (const int remote_branches : {0, 1, 15})
      EXPECT_GE(most_carried_bytes(ranks, remote_branches), ranks * kRowBytes);
  }
}

}  // namespace
}  // namespace cgx::group
