#pragma once

namespace cgx::transport::mpi {

// Throws unless an MPI launcher started `world_size` processes. MPI_Init cannot be asked instead: it would
// make a world of one process, or end this one.
void check_launcher(int world_size);

void check_world_size(int mpi_size, int world_size);

}  // namespace cgx::transport::mpi
