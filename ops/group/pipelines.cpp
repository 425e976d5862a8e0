#include "ops/group/pipelines.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <limits>
#include <new>
#include <tuple>

#include "base/log.h"
#include "base/text.h"
#include "ops/transport/mpi/mpi.h"
#include "ops/transport/shared_memory.h"

namespace cgx::group {

collective::Topology GroupContext::topology() const {
  const std::vector<std::vector<int>> hosts = membership().hosts();
  if (hosts.size() > 1 && config.hierarchy) return {hosts, membership().rank};
  return collective::Topology::flat(membership().size(), membership().rank);
}

collective::Schedule GroupContext::schedule(const Route& route) const {
  const collective::Topology shape = topology();
  const codec::Form offer_form = route.packs_offers ? codec::Form::kPacked : codec::Form::kRaw;
  if (route.on_gpu)
    return collective::Schedule::for_gpu(shape, offer_form, route.uses(Link::kNccl), config.scratch_bytes);

  // Small enough to stay in cache and to fill the pipeline early, large enough that a message's fixed cost is
  // small. Segments grow with the group, whose messages would otherwise shrink. On one host a message costs
  // little, so there they soon stop growing, and each further rank adds the same amount of shared memory.
  const bool one_host = membership().hosts().size() == 1;
  const int least_scale = shape.is_flat() && !one_host ? 2 : 1;  // every message crosses the network
  const int most_scale = one_host ? 2 : std::numeric_limits<int>::max();
  const std::int64_t scale = std::clamp(shape.shard_count() / 4, least_scale, most_scale);
  collective::Schedule schedule{{scale * (2 << 20), scale * ((one_host ? 288 : 512) << 10)}, offer_form};
  schedule.fit(shape, config.scratch_bytes);
  return schedule;
}

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
}

std::vector<int> neighbours_in(const control::Membership& membership) {
  const std::vector<std::vector<int>> hosts = membership.hosts();
  return *std::ranges::find_if(hosts,
                               [&](const auto& ranks) { return std::ranges::count(ranks, membership.rank); });
}

Pipelines::~Pipelines() {
  if (!aborted_ || mpi_ == nullptr) return;
  // MPI cannot recall a transfer, and may yet write to these buffers.
  std::ignore = new (std::nothrow) auto(std::pair(std::move(transports_), std::move(built_)));
}

collective::Pipeline& Pipelines::get(const Route& route, const MakeDevice& make_device) {
  for (const Built& built : built_) {
    if (built.route.path() == route.path()) return *built.pipeline;
  }

  const collective::Topology topology = context_.topology();
  const collective::Schedule schedule = context_.schedule(route);
  std::byte* outbox = nullptr;
  const auto connect = [&](Link link) {
    if (link != Link::kSharedMemory) return link == Link::kMpi ? &mpi() : &gloo_;
    return &share_memory(schedule.slots() * schedule.outbox_bytes(topology), outbox);
  };
  transport::Transport* const between_hosts = connect(route.between_hosts);
  // A rank that is alone on its host needs no shared memory, but all ranks take part in connecting MPI.
  const bool is_needless = topology.neighbours().size() == 1 && route.within_host == Link::kSharedMemory;
  transport::Transport* const within_host = is_needless ? &gloo_ : connect(route.within_host);
  std::shared_ptr<collective::Device> device = make_device();
  auto pipeline = std::make_unique<collective::Pipeline>(
      topology, collective::Links{device.get(), within_host, between_hosts}, schedule, outbox);
  return *built_.emplace_back(Built{route, std::move(device), std::move(pipeline)}).pipeline;
}

transport::Transport& Pipelines::mpi() {
  if (mpi_ != nullptr) return *mpi_;
  const control::Membership& membership = context_.membership();
  const transport::MpiGroup group{.rank = membership.members[membership.rank].global_rank,
                                  .world_size = context_.world_size,
                                  .members = membership.global_ranks(),
                                  .name = context_.nonce,
                                  .timeout = control::kNeverTimesOut,
                                  .cancelled = [this] { return context_.monitor->is_broken(); }};
  mpi_ = &keep(transport::load_mpi().connect(group));
  return *mpi_;
}

transport::Transport& Pipelines::share_memory(std::size_t outbox_bytes, std::byte*& outbox) {
  const control::Membership& membership = context_.membership();
  const std::vector<int> ranks = neighbours_in(membership);
  const std::string name = concat("cgx-", context_.nonce, "-", ranks[0], "-", built_.size());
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
               ". The results are the same, but slower");
    }
    return gloo_;
  }
}

transport::Transport& Pipelines::keep(std::unique_ptr<transport::Transport> transport) {
  const std::scoped_lock lock(mutex_);
  if (aborted_) transport->abort();
  return *transports_.emplace_back(std::move(transport));
}

void Pipelines::abort() noexcept {
  const std::scoped_lock lock(mutex_);
  aborted_ = true;
  for (const auto& transport : transports_) transport->abort();
}

}  // namespace cgx::group
