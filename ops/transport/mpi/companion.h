#pragma once

#include "ops/transport/mpi/mpi.h"

namespace cgx::transport::mpi {

// All that libcgx_mpi.so exports: the functions of mpi.h.
struct Companion {
  decltype(&start_mpi) start;
  decltype(&connect_mpi) connect;
  decltype(&mpi_broadcast) broadcast;
  decltype(&mpi_is_cuda_aware) is_cuda_aware;
  decltype(&mpi_version) version;
};

// See `connect_mpi`. It is in group.cpp.
std::unique_ptr<Transport> connect(const MpiGroup& group);

extern "C" [[gnu::visibility("default")]] const Companion* cgx_mpi_companion();

}  // namespace cgx::transport::mpi
