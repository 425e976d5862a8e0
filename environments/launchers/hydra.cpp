#include <sys/socket.h>

#include "environments/launchers/launchers.h"

namespace cgx::environments {
namespace {

// Hydra exports no job id. On a single host its proxy, at the other end of PMI_FD, tells jobs apart.
std::string proxy_of(const Variables& variables) {
  ucred peer{};
  socklen_t size = sizeof peer;
  const auto socket = variables.integer("PMI_FD", 0, 1 << 30);
  if (socket && getsockopt(*socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.pid > 0) {
    return std::to_string(peer.pid);
  }
  return variables.text("PMI_PORT").value_or("job");
}

}  // namespace

// The mpiexec of MPICH, Intel MPI and MVAPICH.
std::optional<LauncherInfo> read_hydra(const Variables& variables, const Request& /*request*/) {
  const auto rank = variables.first_of({"PMI_RANK", "PMI_ID"});
  if (!variables.has("MPI_LOCALRANKID") || !variables.has(rank)) return std::nullopt;
  LauncherInfo info = read_ranks(variables, rank, "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS");
  const bool one_host = info.local_size && info.local_size == info.world_size;
  info.job = "Hydra " + (one_host ? proxy_of(variables) : "job");
  return within_allocation(info, variables);
}

// Many launchers set these names, so they count only when no launcher is recognised. Ignoring them would turn
// one job into many independent trainings.
std::optional<LauncherInfo> read_pmi(const Variables& variables, const Request& /*request*/) {
  const auto rank = variables.first_of({"PMI_RANK", "PMIX_RANK"});
  if (!variables.has(rank)) return std::nullopt;
  LauncherInfo info = read_ranks(variables, rank, "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE");
  info.job = "MPI " + variables.text("PMIX_NAMESPACE").value_or("job");
  return within_allocation(info, variables);
}

}  // namespace cgx::environments
