// What libcgx_mpi.so exports.

#include <array>

#include "ops/transport/mpi/messages.h"

#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

namespace cgx::transport::mpi {
namespace {

void start_within(int rank, int world_size, Duration timeout) {
  start(rank, world_size, {timeout});
}

// Down a binary tree. MPI's own broadcast could not be given up at the deadline.
std::string broadcast(const std::string& text, int rank, int world_size, Duration timeout) {
  const Waiter waiter{timeout};
  start(rank, world_size, waiter);
  std::optional<std::string> result = text;
  if (rank > 0) {
    const int parent = (rank - 1) / 2;
    waiter.wait([&] { return (result = try_receive_text(Access(), parent, kBroadcastTag)).has_value(); },
                [&] { return "a broadcast from rank " + std::to_string(parent) + " over MPI"; });
  }
  std::vector<int> children;
  for (int child = 2 * rank + 1; child < std::min(2 * rank + 3, world_size); ++child)
    children.push_back(child);
  send_text(children, kBroadcastTag, *result, waiter);
  return *result;
}

bool is_cuda_aware() {
#if defined(MPIX_CUDA_AWARE_SUPPORT) && MPIX_CUDA_AWARE_SUPPORT
  return MPIX_Query_cuda_support() == 1;
#else
  return false;
#endif
}

std::string version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string description = text.data();
  return description.substr(0, description.find_first_of(",\n"));
}

}  // namespace

extern "C" [[gnu::visibility("default")]] const Mpi cgx_mpi = {start_within, connect, broadcast,
                                                               is_cuda_aware, version};

}  // namespace cgx::transport::mpi
