#include <sys/socket.h>

#include <algorithm>
#include <climits>

#include "environments/launchers/launchers.h"

namespace cgx::environments {
namespace {

// The process at the other end of PMI_FD, of which each host has one for each mpiexec.
std::optional<int> proxy_of(const Variables& variables) {
  ucred peer{};
  socklen_t size = sizeof peer;
  const auto socket = variables.hint("PMI_FD", 0, INT_MAX);
  if (!socket || getsockopt(*socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 || peer.pid <= 0)
    return std::nullopt;
  return peer.pid;
}

// What tells this mpiexec from others, alike on all its hosts. Only Intel's exports an id.
std::optional<std::string> id_of_mpiexec(const Variables& variables, bool one_host) {
  if (auto id = variables.text("I_MPI_HYDRA_UUID")) return id;
  const std::optional<int> proxy = proxy_of(variables);
  if (proxy) {
    // The proxies are told where their mpiexec listens.
    const std::vector<std::string> words = command_line_of(*proxy);
    const auto option = std::ranges::find(words, "--control-port");
    if (words.end() - option >= 2) return printable(*(option + 1));
  }
  if (one_host) return proxy ? std::to_string(*proxy) : variables.text("PMI_PORT");
  return slurm_step(variables);  // one srun starts all the proxies
}

}  // namespace

// The mpiexec of MPICH, Intel MPI and MVAPICH.
std::optional<LauncherInfo> read_hydra(const Variables& variables, const Request& /*request*/) {
  const auto rank = variables.first_of({"PMI_RANK", "PMI_ID"});
  if (!variables.has("MPI_LOCALRANKID") || !variables.has(rank)) return std::nullopt;
  const LauncherInfo info = read_ranks(variables, rank, "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS");
  const bool one_host = info.local_size && info.local_size == info.world_size;
  return within_allocation(info, "Hydra", id_of_mpiexec(variables, one_host), variables);
}

// Many launchers set these names, so they count only when no launcher is recognised. Ignoring them would turn
// one job into many independent trainings.
std::optional<LauncherInfo> read_pmi(const Variables& variables, const Request& request) {
  const auto rank = variables.first_of({"PMI_RANK", "PMIX_RANK"});
  if (!variables.has(rank) || (!request.launcher && has_inherited_slurms_pmi(variables))) return std::nullopt;
  const LauncherInfo info = read_ranks(variables, rank, "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE");
  return within_allocation(info, "MPI", variables.text("PMIX_NAMESPACE"), variables);
}

}  // namespace cgx::environments
