#include "environments/launch.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/hash.h"
#include "base/socket.h"
#include "environments/host_list.h"
#include "environments/launchers/launchers.h"

namespace cgx::environments {
namespace {

struct Launcher {
  std::string_view name;
  Reader* read;
};

// The order of precedence. A launcher comes before those that it may run inside: under mpirun or torchrun,
// Slurm's variables describe a daemon.
constexpr std::array<Launcher, 15> kLaunchers = {{
    {"self", read_self_launch},
    {"torchrun", read_torchrun},
    {"lsf", read_jsrun},
    {"openmpi", read_open_mpi},
    {"mvapich", read_mvapich},
    {"hydra", read_hydra},
    {"pals", read_pals},
    {"flux", read_flux},
    {"lsf", read_blaunch},
    {"submitit", read_submitit},
    {"slurm", read_slurm},
    {"pmi", read_pmi},
    {"kubeflow", read_kubeflow},
    {"variables", read_plain_variables},
    {"cloud", read_cloud},
}};

constexpr int kTorchPort = 29500;

struct Detected {
  std::string launcher;
  LauncherInfo info;
};

Detected alone() {
  Detected found{"self", {}};
  found.info.one_per_node = true;
  return found;
}

// Whether a launcher's task is a script that went on to start more processes, and numbered them itself. Any
// other RANK is a stale one, exported before the launcher ran.
bool started_more(const LauncherInfo& info, const Variables& variables) {
  const auto world_size = variables.hint("WORLD_SIZE");
  if (!info.world_size || world_size <= info.world_size || !variables.has("RANK")) return false;
  const bool task_per_node = info.num_nodes ? info.num_nodes == info.world_size : info.local_size == 1;
  return info.world_size == 1 || (task_per_node && variables.has("LOCAL_RANK"));
}

Detected find_launcher(const Variables& variables, const Request& request) {
  for (const auto& [name, read] : kLaunchers) {
    // The processes of a self-launch run the same script as the first, which may name its launcher.
    if (request.launcher && name != *request.launcher && name != "self") continue;
    const auto info = read(variables, request);
    if (!info) continue;
    if (!request.launcher && started_more(*info, variables)) {
      Detected inner{"variables", *read_plain_variables(variables, request)};
      if (info->world_size > 1) inner.info.hosts = info->hosts;
      return inner;
    }
    return {std::string(name), *info};
  }
  if (!request.launcher) {
    // A notebook's server is often a batch job, whose tasks only stand for its processors.
    if (!request.is_interactive) check_srun_not_forgotten(variables);
  } else if (*request.launcher != "self") {
    throw Refusal("CgxEnvironment(launcher=\"", *request.launcher,
                  "\") was given, but this process has none of that launcher's variables. Start it with that "
                  "launcher, or leave the argument out.");
  }
  return alone();
}

Detected find_with_overrides(const Variables& variables, const Request& request) {
  Detected found;
  try {
    found = find_launcher(variables, request);
  } catch (const Refusal&) {
    if (request.launcher || !request.global_rank || !request.world_size) throw;
    found = alone();  // the arguments replace what was wrong
  }
  LauncherInfo& info = found.info;
  const auto differs = [](auto asked, auto told) { return asked && told && asked != told; };
  if (info.one_per_node || info.world_size == 1) {
    if (!request.global_rank && !request.world_size) return found;
    found = {"arguments", {}};
    if (request.world_size == 1) info.rank = 0;
  } else if (differs(request.world_size, info.world_size)) {
    // These describe other processes than ours, which may even come from several jobs.
    info.local_rank = info.local_size = info.port = std::nullopt;
    info.job.clear();
  }
  if (request.global_rank) info.rank = request.global_rank;
  if (request.world_size) info.world_size = request.world_size;
  return found;
}

// Turns one process per node into as many as the node has devices.
void plan_self_launch(LauncherInfo& info, const Request& request) {
  if (!info.num_nodes) info.num_nodes = request.num_nodes;
  if (!info.local_size) info.local_size = request.devices;
  if (*info.num_nodes > 1 && !info.node_rank) {
    throw Refusal(
        "The job is to have ", *info.num_nodes,
        " nodes (num_nodes), but no launcher started this process on several. Start it with srun, mpirun "
        "or torchrun, or set NODE_RANK and MASTER_ADDR on each node.");
  }
  info.node_rank = info.node_rank.value_or(0);
  if (*info.node_rank >= *info.num_nodes) {
    throw Refusal("The node rank is ", *info.node_rank, ", but the job has ",
                  count_of(*info.num_nodes, "node"), ". Pass num_nodes, and count NODE_RANK from 0.");
  }
  info.rank = product(*info.local_size, *info.node_rank);
  info.world_size = product(*info.local_size, *info.num_nodes);
  info.local_rank = 0;
}

int settle_world_size(const Detected& found, const Variables& variables, const Request& request) {
  const LauncherInfo& info = found.info;
  if (info.world_size) return *info.world_size;
  if (const auto exported = variables.count("WORLD_SIZE")) return *exported;
  // These assume equal nodes. If they are not, the roll call finds that the world sizes differ.
  if (request.num_nodes > 1) return product(info.local_size.value_or(request.devices), request.num_nodes);
  if (info.num_nodes && info.local_size) return product(*info.local_size, *info.num_nodes);
  throw Refusal("The world size is unknown: the launcher (", found.launcher,
                ") gives a rank but not the number of processes. Export WORLD_SIZE, or pass "
                "CgxEnvironment(world_size=...).",
                info.hosts.problem.empty() ? "" : " ", info.hosts.problem);
}

// A MASTER_ADDR from the job script that cannot be right for this launch, whose own hosts are known.
bool is_stale(const Address& address, const LauncherInfo& info) {
  if (info.hosts.names.size() > 1 && (address.host == "localhost" || is_loopback(address.host))) return true;
  return std::ranges::any_of(info.unused_hosts,
                             [&](const auto& host) { return short_name(host) == short_name(address.host); });
}

// MASTER_ADDR, unless it is stale, or is malformed where the launch can do without it.
std::optional<Address> exported_address(const Variables& variables, const LauncherInfo& info, bool one_host) {
  try {
    const auto address = variables.address("MASTER_ADDR");
    return address && is_stale(*address, info) ? std::nullopt : address;
  } catch (const Refusal&) {
    if (!one_host && info.hosts.names.empty()) throw;
    return std::nullopt;
  }
}

// Below the ephemeral range, and clear of torchrun's defaults.
int port_for(std::string_view job) {
  if (job.empty()) return kTorchPort;
  return 15000 + static_cast<int>(hash_of(job) % 14000);
}

StoreEndpoint choose_store(const Launch& launch, const LauncherInfo& info, const Variables& variables,
                           const Request& request) {
  const bool one_host = launch.local_size == launch.world_size;
  const bool lone = info.one_per_node && one_host;
  auto address = request.main_address;
  if (!address && !lone) address = exported_address(variables, info, one_host);

  StoreEndpoint store;
  if (address) {
    store.addresses = {address->host};
    store.loopback_only = launch.launcher == "self" && one_host && address->host == "127.0.0.1";
  } else if (one_host && (launch.launcher != "slurm" || info.hosts.names.empty())) {
    store.addresses = {"127.0.0.1"};
    store.on_main_host = store.loopback_only = true;
  } else if (const auto& hosts = info.hosts.names; !hosts.empty()) {
    store.addresses = {hosts[0]};
    store.stand_in = info.likely_main_address;
    store.on_main_host = info.may_skip_hosts ? launch.rank == 0 : info.on_main_host;
    if (info.may_skip_hosts) store.other_hosts.assign(hosts.begin() + 1, hosts.end());
  } else {
    store.problem = info.hosts.problem;
    if (!store.problem.empty() && !info.is_mpi) throw Refusal(store.problem);  // MPI may yet tell
  }

  auto port = request.main_port;
  if (!port && address) port = address->port;
  // A lone worker of torchrun finds MASTER_PORT taken by its agent.
  if (!port && !(lone && variables.has("TORCHELASTIC_RUN_ID"))) {
    // No firewall lies within one host, so there a port of our own choice is as good.
    port = one_host ? variables.hint("MASTER_PORT", 1, kMaxPort) : variables.port("MASTER_PORT");
    if (port == info.ignored_port) port.reset();
  }
  store.port_is_given = port.has_value();
  store.port = port.value_or(lone ? 0 : info.port.value_or(port_for(launch.job)));
  store.served_by_launcher = info.serves_store && store.port == variables.hint("MASTER_PORT");
  return store;
}

}  // namespace

LauncherInfo read_ranks(const Variables& variables, std::string_view rank, std::string_view world_size,
                        std::string_view local_rank, std::string_view local_size) {
  LauncherInfo info;
  info.rank = variables.index(rank);
  info.world_size = variables.count(world_size);
  info.local_rank = variables.index_hint(local_rank);
  info.local_size = variables.count_hint(local_size);
  return info;
}

Hosts Hosts::at(const Variables& variables, std::string_view name) {
  if (!variables.has(name)) return {};
  return read([&] { return std::vector{variables.address(name).value().host}; });
}

std::vector<std::string> command_line_of(std::int64_t process) {
  return split(read_file(concat("/proc/", process, "/cmdline")), std::string_view("\0", 1));
}

int product(int per_node, int nodes) {
  if (std::int64_t{per_node} * nodes > kMaxWorldSize) {
    throw Refusal(count_of(nodes, "node"), " of ", count_of(per_node, "process"), " make a world size above ",
                  kMaxWorldSize, ". Check devices and num_nodes.");
  }
  return per_node * nodes;
}

Launch detect(const Variables& variables, const Request& request) {
  Detected found = find_with_overrides(variables, request);
  LauncherInfo& info = found.info;
  if (!info.one_per_node) {
    info.world_size = settle_world_size(found, variables, request);
    if (!info.rank) {
      throw Refusal("The world size is ", *info.world_size,
                    ", but this process has no rank. Export RANK, or pass CgxEnvironment(global_rank=...).");
    }
    if (*info.rank >= *info.world_size) {
      throw Refusal("Rank ", *info.rank, " is not below the world size ", *info.world_size, " (from ",
                    found.launcher, "). The world size counts processes, not nodes, and ranks count from 0.");
    }
    if (info.world_size == 1 && !request.world_size) found = alone();
  }
  if (info.one_per_node) plan_self_launch(info, request);

  Launch launch;
  launch.launcher = found.launcher;
  launch.job = info.job;
  launch.rank = *info.rank;
  launch.world_size = *info.world_size;
  launch.local_rank = request.local_rank ? request.local_rank : info.local_rank;
  launch.local_size = launch.world_size == 1 ? 1 : info.local_size;
  launch.node_rank = info.node_rank;
  launch.num_nodes = launch.local_size == launch.world_size ? 1 : info.num_nodes;
  try {
    launch.store = choose_store(launch, info, variables, request);
  } catch (const Refusal&) {
    if (!request.has_group) throw;
  }
  if (!info.may_skip_hosts) launch.hosts = info.hosts.names;
  launch.advice = info.advice;
  launch.starts_others = info.one_per_node && info.local_size > 1;
  launch.ranks_set_by_hand = found.launcher == "variables" || found.launcher == "arguments";
  launch.can_ask_mpi = info.is_mpi && launch.store.addresses.empty();
  return launch;
}

std::optional<Launch> salvage(const Variables& variables, const Request& request) {
  // A real launcher gives all its processes the same fault. Variables set by hand can be wrong on just one.
  try {
    const auto address = request.main_address ? request.main_address : variables.address("MASTER_ADDR");
    if (!address || !variables.has("RANK")) return std::nullopt;
    Launch launch;
    launch.launcher = "variables";
    launch.rank = variables.index_hint("RANK").value_or(-1);
    launch.world_size = variables.count_hint("WORLD_SIZE").value_or(2);
    launch.store.addresses = {address->host};
    launch.store.port = request.main_port.value_or(
        address->port.value_or(variables.port("MASTER_PORT").value_or(kTorchPort)));
    return launch;
  } catch (const Refusal&) {
    return std::nullopt;
  }
}

void check_launcher_name(const std::string& name) {
  std::vector<std::string> names;
  names.reserve(kLaunchers.size());
  for (const auto& launcher : kLaunchers) names.emplace_back(launcher.name);
  if (std::ranges::count(names, name) > 0) return;
  throw std::invalid_argument(
      concat("launcher is '", printable(name), "', but must be one of: ", join(distinct(names)), "."));
}

}  // namespace cgx::environments
