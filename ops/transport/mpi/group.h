#pragma once

#include "ops/transport/mpi/mpi.h"

namespace cgx::transport::mpi {

// See `connect_mpi`.
std::unique_ptr<Transport> connect(const MpiGroup& group);

}  // namespace cgx::transport::mpi
