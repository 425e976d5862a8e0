#include <torch/library.h>

#include <algorithm>
#include <utility>

#include "ops/transport/mpi/mpi.h"

namespace cgx::transport {
namespace {

std::string mpi_broadcast_op(const std::string& text, int64_t rank, int64_t world_size,
                             double timeout_seconds) {
  TORCH_CHECK_VALUE(rank >= 0 && rank < world_size && std::in_range<int>(world_size), "rank ", rank,
                    " is not in a world of size ", world_size);
  TORCH_CHECK_VALUE(timeout_seconds > 0, "the timeout is ", timeout_seconds, " s; it must be positive");
  const std::chrono::duration<double> timeout(std::min(timeout_seconds, 1e9));
  return load_mpi().broadcast(text, static_cast<int>(rank), static_cast<int>(world_size),
                              std::chrono::ceil<std::chrono::milliseconds>(timeout));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cgx, library) {
  library.def("_mpi_broadcast(str text, int rank, int world_size, float timeout_seconds=600.) -> str",
              &mpi_broadcast_op);
  library.def("_mpi_version() -> str", [] { return load_mpi().version(); });
}

}  // namespace cgx::transport
