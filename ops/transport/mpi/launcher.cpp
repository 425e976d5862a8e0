#include "ops/transport/mpi/launcher.h"

#include <mpi.h>

#include <cstdlib>
#include <stdexcept>
#include <string>

namespace cgx::transport::mpi {
namespace {

#ifdef OPEN_MPI
constexpr bool kOpenMpi = true;
#else
constexpr bool kOpenMpi = false;
#endif

bool is_set(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0';
}

bool has_launcher() {
  if (is_set("PMIX_RANK")) return true;
  return is_set(kOpenMpi ? "OMPI_COMM_WORLD_RANK" : "PMI_RANK");
}

}  // namespace

void check_launcher(int world_size) {
  if (!has_launcher()) {
    const std::string seen = is_set("SLURM_STEP_ID") ? "this Slurm step was started without PMIx"
                             : is_set("PMI_RANK") ? "this process was started by the launcher of another MPI"
                                                  : "this process was not started by an MPI launcher";
    throw std::runtime_error("MPI cannot reach the other ranks: " + seen + ". Start the job with " +
                             (kOpenMpi ? "Open MPI's " : "") +
                             "mpirun or with srun --mpi=pmix, or do not ask for the MPI transport.");
  }
  // Under mpirun, Slurm's variables describe mpirun's daemons, so they come last.
  for (const char* variable : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (!is_set(variable)) continue;
    check_world_size(std::atoi(std::getenv(variable)), world_size);
    return;
  }
}

void check_world_size(int mpi_size, int world_size) {
  if (mpi_size == world_size) return;
  throw std::runtime_error(
      "MPI's world is not torch's: its size is " + std::to_string(mpi_size) + " and torch's is " +
      std::to_string(world_size) +
      ". Let the MPI launcher start every rank itself, without torchrun or a self-launch in "
      "between, or do not ask for the MPI transport.");
}

}  // namespace cgx::transport::mpi
