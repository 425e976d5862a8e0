#pragma once

#include <cstddef>
#include <cstdint>
#include <tuple>

#include "ops/group/config.h"

namespace cgx::group {

// What a call asks of a group.
struct Traffic {
  enum class Class : std::uint8_t {
    kOther,       // any exact collective, send or receive but the following
    kBeyondNccl,  // has a bitwise op or a sparse tensor
    kPlainSum,    // torch's all_reduce, of one tensor and an op that the pipeline could take
    kExact,       // our own all-reduce or a bucket, with 32 bits throughout
    kCompressed,  // the same with fewer
  };

  Class what = Class::kOther;
  bool on_gpu = false;
  bool asks_for_mpi = false;  // by an argument
};

// Which of a group's GPUs NVLink joins.
enum class NvLink : std::uint8_t { kNone, kWithinHosts, kAll };

// What a group runs on.
struct Hardware {
  bool one_host = false;
  NvLink nvlink = NvLink::kNone;
};

enum class Link : std::uint8_t { kSharedMemory, kGloo, kMpi, kNccl };

// How a call travels. A GPU's tensor that is not on NCCL goes through the host, and has one link for both
// levels.
struct Route {
  bool on_gpu = false;
  bool pipelined = false;     // by our own all-reduce, and not by the inner backend's collective
  bool compressed = false;    // or else every parameter is exact, whatever its settings
  bool packs_offers = false;  // the ranks of a host compress what they send each other, too
  Link within_host = Link::kGloo;
  Link between_hosts = Link::kGloo;

  bool uses(Link link) const { return within_host == link || between_hosts == link; }
  // Routes of one path share a pipeline.
  auto path() const { return std::tuple(on_gpu, packs_offers, within_host, between_hosts); }
  bool operator==(const Route&) const = default;
};

// The one place that decides it. All its arguments are the same on every rank, and so the route is.
Route choose_route(const Traffic& traffic, const Config& config, const Hardware& hardware);

// An exact all-reduce or a broadcast of up to so many bytes on the CPU takes no route: its agreement carries
// it. The busiest host sends a copy on each of its `remote_branches`; see control::Tree.
std::size_t most_carried_bytes(int ranks, int remote_branches);

}  // namespace cgx::group
