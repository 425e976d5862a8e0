#include "ops/group/host_pipelines.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <tuple>

#include "base/log.h"
#include "ops/transport/mpi/mpi.h"
#include "ops/transport/shared_memory.h"

namespace cgx::group {
namespace {

using collective::Pipeline;
using collective::SegmentLimits;
using collective::Topology;

// Small enough to stay in cache and to fill the pipeline early, large enough that a message's fixed cost is
// small. Segments grow with the group, whose messages would otherwise shrink.
SegmentLimits wanted_limits(const Topology& topology, bool one_host) {
  const int least_scale = topology.is_flat() && !one_host ? 2 : 1;  // every message crosses the network
  const std::int64_t scale = std::max(least_scale, topology.shard_count() / 4);
  return {.raw_bytes = scale * (2 << 20), .packed_bytes = scale * ((one_host ? 288 : 512) << 10)};
}

}  // namespace

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
}

std::vector<int> neighbours_in(const control::Membership& membership) {
  const std::vector<std::vector<int>> hosts = membership.hosts();
  return *std::ranges::find_if(hosts,
                               [&](const auto& ranks) { return std::ranges::count(ranks, membership.rank); });
}

HostPipelines::~HostPipelines() {
  if (!aborted_ || mpi_ == nullptr) return;
  // MPI cannot recall a transfer, and may yet write to these buffers.
  for (auto& pipeline : pipelines_) std::ignore = pipeline.release();
  for (auto& transport : transports_) std::ignore = transport.release();
}

Pipeline& HostPipelines::get(bool over_mpi) {
  std::unique_ptr<Pipeline>& pipeline = pipelines_[over_mpi ? 1 : 0];
  if (!pipeline) pipeline = build(over_mpi);
  return *pipeline;
}

std::unique_ptr<Pipeline> HostPipelines::build(bool over_mpi) {
  const control::Membership& membership = monitor_.membership();
  const Config& config = setting_.config;
  const std::vector<std::vector<int>> hosts = membership.hosts();
  const bool one_host = hosts.size() == 1;
  Topology topology = one_host || !config.hierarchy ? Topology::flat(membership.size(), membership.rank)
                                                    : Topology(hosts, membership.rank);
  const SegmentLimits limits =
      Pipeline::fit(topology, wanted_limits(topology, one_host), config.scratch_bytes);

  collective::Links links{&device_, &gloo_, &gloo_, config.compress_within_host.value_or(false)};
  std::byte* outbox = nullptr;
  if (one_host || topology.neighbours().size() > 1) {
    const bool by_mpi = config.within_host == Communicator::kMpi ||
                        (one_host && config.within_host == Communicator::kDefault);
    links.within_host = over_mpi && by_mpi ? &mpi()
                                           : &share_memory(neighbours_in(membership),
                                                           Pipeline::outbox_bytes(topology, limits), outbox);
  }
  if (one_host) {
    links.between_hosts = links.within_host;
  } else if (over_mpi && config.between_hosts != Communicator::kNccl) {
    links.between_hosts = &mpi();
  }
  return std::make_unique<Pipeline>(std::move(topology), links, limits, outbox);
}

transport::Transport& HostPipelines::mpi() {
  if (mpi_ != nullptr) return *mpi_;
  const control::Membership& membership = monitor_.membership();
  const transport::MpiGroup group{.rank = membership.members[membership.rank].global_rank,
                                  .world_size = setting_.world_size,
                                  .members = membership.global_ranks(),
                                  .name = setting_.nonce,
                                  .timeout = control::kNeverTimesOut,
                                  .cancelled = [this] { return monitor_.is_broken(); }};
  mpi_ = &keep(transport::connect_mpi(group));
  return *mpi_;
}

transport::Transport& HostPipelines::share_memory(const std::vector<int>& ranks, std::size_t outbox_bytes,
                                                  std::byte*& outbox) {
  const control::Membership& membership = monitor_.membership();
  const std::string name = "/cgx-" + setting_.nonce + "-" + std::to_string(ranks[0]) +
                           (pipelines_[0] || pipelines_[1] ? "b" : "a");
  try {
    auto memory = std::make_unique<transport::SharedMemory>(
        transport::SharedMemory::Options{name, ranks, membership.rank, outbox_bytes,
                                         std::ssize(ranks) <= usable_cores()},
        *gloo_.open(transport::Transport::kChannels - 1));
    outbox = memory->outbox();
    return keep(std::move(memory));
  } catch (const transport::SharedMemory::Unavailable& reason) {
    static std::atomic<bool> warned = false;
    if (membership.rank == ranks[0] && !warned.exchange(true)) {
      log_line("warning: the ranks on " + membership.members[membership.rank].host +
               " will use Gloo instead of shared memory, because " + reason.what() +
               ". The results are the same, but slower. With Docker, pass --shm-size or --ipc=host");
    }
    return gloo_;
  }
}

transport::Transport& HostPipelines::keep(std::unique_ptr<transport::Transport> transport) {
  const std::scoped_lock lock(mutex_);
  if (aborted_) transport->abort();
  return *transports_.emplace_back(std::move(transport));
}

void HostPipelines::abort() noexcept {
  const std::scoped_lock lock(mutex_);
  aborted_ = true;
  for (const auto& transport : transports_) transport->abort();
}

}  // namespace cgx::group
