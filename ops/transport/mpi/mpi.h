#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/companion.h"
#include "ops/transport/transport.h"

// MPI as a transport. The code that calls MPI is in a companion library, which is loaded on first
// use. Its functions may be called from any thread, and throw std::runtime_error with the cause and the fix.
namespace cgx::transport {

struct MpiGroup {
  int rank = 0;              // this process's, in torch's world
  int world_size = 0;        // torch's
  std::vector<int> members;  // their ranks in torch's world, in the group's order
  std::string name;          // the same on all members
  std::chrono::milliseconds timeout = std::chrono::minutes(30);  // for connecting, and for each later wait
  std::function<bool()> cancelled = {};                          // optional; polled while connecting
};

struct Mpi {
  // Starts MPI, or joins the MPI that the program started. Every process of the job takes part in the first
  // call; later ones only check their arguments.
  void (*start)(int rank, int world_size, std::chrono::milliseconds timeout);

  // Calls `start`, after which only the members take part.
  // MPI cannot recall a transfer under way, so the buffers of an exchange that failed must never be freed.
  std::unique_ptr<Transport> (*connect)(const MpiGroup& group);

  // Calls `start` and returns rank 0's `text` on every rank.
  std::string (*broadcast)(const std::string& text, int rank, int world_size,
                           std::chrono::milliseconds timeout);

  // Whether messages may lie in GPU memory. Ask once MPI has started.
  bool (*is_cuda_aware)();

  // The MPI library's name and version. Does not start it.
  std::string (*version)();
};

inline const Mpi& load_mpi() {
  static const auto& table =
      load_companion<Mpi>("libcgx_mpi.so", "cgx_mpi", "MPI",
                          "Install Open MPI's headers (Debian: libopenmpi-dev) or load its module, then "
                          "install lightning-cgx again with CGX_MPI=ON.");
  return table;
}

}  // namespace cgx::transport
