#include "ops/group/route.h"

#include <algorithm>

namespace cgx::group {

Route choose_route(const Traffic& traffic, const Config& config, const Hardware& hardware) {
  using Class = Traffic::Class;
  const bool is_ours = traffic.what == Class::kExact || traffic.what == Class::kCompressed;
  const bool one_host = hardware.one_host;

  // MPI takes the links that a variable gives it, and the group's outermost ones unless a variable keeps
  // them.
  const bool mpi_wanted = is_ours && (traffic.asks_for_mpi || config.wants_mpi());
  const Communicator outer = one_host ? config.within_host : config.between_hosts;
  const bool outer_is_mpi = mpi_wanted && (outer == Communicator::kMpi || outer == Communicator::kDefault);

  Route route{.on_gpu = traffic.on_gpu};
  if (traffic.on_gpu) {
    const bool by_gloo = config.share_gpu || traffic.what == Class::kBeyondNccl;
    route.within_host = route.between_hosts = outer_is_mpi ? Link::kMpi : by_gloo ? Link::kGloo : Link::kNccl;
    // Compressing pays on PCIe, but NVLink is faster than the kernels.
    const NvLink nvlink = route.uses(Link::kNccl) ? hardware.nvlink : NvLink::kNone;
    const bool packs = config.compress_within_host.value_or(nvlink == NvLink::kNone);
    route.compressed = traffic.what == Class::kCompressed && (packs || !(one_host || nvlink == NvLink::kAll));
    // With nothing to compress, nothing beats NCCL's own all-reduce.
    route.pipelined = route.compressed || (is_ours && !route.uses(Link::kNccl));
    route.packs_offers = route.pipelined && !one_host && packs;
    return route;
  }

  route.compressed =
      traffic.what == Class::kCompressed && (!one_host || config.compress_within_host.value_or(true));
  // Within a host, the pipeline over shared memory is several times faster than Gloo.
  route.pipelined = is_ours || (traffic.what == Class::kPlainSum && one_host);
  if (!route.pipelined) return route;
  route.packs_offers = !one_host && config.compress_within_host.value_or(false);
  const bool inner_is_mpi = one_host ? outer_is_mpi : mpi_wanted && config.within_host == Communicator::kMpi;
  route.within_host = inner_is_mpi ? Link::kMpi : Link::kSharedMemory;
  route.between_hosts = one_host ? route.within_host : outer_is_mpi ? Link::kMpi : Link::kGloo;
  return route;
}

// Within a host, shared memory is soon faster than sockets. Between hosts, carrying saves round trips but
// sends more than a ring does, and the limit keeps that to 4 ms at 1 Gbit/s. A ring also takes two steps for
// each rank, one after the other, so a large group carries more: a row for each rank always fits.
std::size_t most_carried_bytes(int ranks, int remote_branches) {
  return std::max(256 * ranks, remote_branches == 0 ? 16 << 10 : (512 << 10) / std::max(remote_branches, 2));
}

}  // namespace cgx::group
