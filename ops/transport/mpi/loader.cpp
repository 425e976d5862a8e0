#include <dlfcn.h>

#include <filesystem>
#include <stdexcept>

#include "ops/transport/mpi/companion.h"

namespace cgx::transport {
namespace {

const mpi::Companion& load_companion() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&load_companion), &self);
  const auto path = std::filesystem::path(self.dli_fname).replace_filename("libcgx_mpi.so");
  if (!std::filesystem::exists(path)) {
    throw std::runtime_error(
        "lightning-cgx was built without MPI. Install Open MPI's headers (Debian: libopenmpi-dev) or load "
        "its "
        "module, then install lightning-cgx again with CGX_MPI=ON.");
  }
  // Never closed: MPI can start only once in a process.
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? dlsym(library, "cgx_mpi_companion") : nullptr;
  if (entry == nullptr) {
    throw std::runtime_error("lightning-cgx cannot load MPI (" + std::string(dlerror()) +
                             "). Install the MPI that it was built with on this host, or load its module.");
  }
  return *reinterpret_cast<decltype(&mpi::cgx_mpi_companion)>(entry)();
}

const mpi::Companion& companion() {
  static const mpi::Companion& loaded = load_companion();
  return loaded;
}

}  // namespace

void start_mpi(int rank, int world_size, std::chrono::milliseconds timeout) {
  companion().start(rank, world_size, timeout);
}

std::unique_ptr<Transport> connect_mpi(const MpiGroup& group) {
  return companion().connect(group);
}

std::string mpi_broadcast(const std::string& text, int rank, int world_size,
                          std::chrono::milliseconds timeout) {
  return companion().broadcast(text, rank, world_size, timeout);
}

bool mpi_is_cuda_aware() {
  return companion().is_cuda_aware();
}

std::string mpi_version() {
  return companion().version();
}

}  // namespace cgx::transport
