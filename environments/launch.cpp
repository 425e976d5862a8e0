#include "environments/launch.h"

#include <algorithm>
#include <array>
#include <cstdint>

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
constexpr std::array<Launcher, 14> kLaunchers = {{
    {"self", read_self_launch},
    {"torchrun", read_torchrun},
    {"lsf", read_jsrun},
    {"openmpi", read_open_mpi},
    {"mvapich", read_mvapich},
    {"hydra", read_hydra},
    {"pals", read_pals},
    {"flux", read_flux},
    {"lsf", read_blaunch},
    {"slurm", read_slurm},
    {"pmi", read_pmi},
    {"kubeflow", read_kubeflow},
    {"variables", read_plain_variables},
    {"cloud", read_cloud},
}};

constexpr int kTorchPort = 29500;

struct Found {
  std::string launcher;
  Clues clues;
};

Found alone() {
  Found found{"self", {}};
  found.clues.one_per_node = true;
  return found;
}

// Whether a launcher's task is a script that went on to start more processes, and numbered them itself. Any
// other RANK is a stale one, exported before the launcher ran.
bool started_more(const Clues& clues, const Variables& variables) {
  const auto world_size = to_integer(variables.text("WORLD_SIZE").value_or(""));
  if (!clues.world_size || world_size <= clues.world_size || !variables.has("RANK")) return false;
  const bool task_per_node = clues.num_nodes ? clues.num_nodes == clues.world_size : clues.local_size == 1;
  return clues.world_size == 1 || (task_per_node && variables.has("LOCAL_RANK"));
}

Found find_launcher(const Variables& variables, const Request& request) {
  for (const auto& [name, read] : kLaunchers) {
    // The processes of a self-launch run the same script as the first, which may name its launcher.
    if (request.launcher && name != *request.launcher && name != "self") continue;
    const auto clues = read(variables, request);
    if (!clues) continue;
    if (!request.launcher && started_more(*clues, variables)) {
      Found inner{"variables", *read_plain_variables(variables, request)};
      if (clues->world_size > 1) inner.clues.hosts = clues->hosts;
      return inner;
    }
    return {std::string(name), *clues};
  }
  if (!request.launcher) {
    check_srun_not_forgotten(variables);
  } else if (*request.launcher != "self") {
    throw Refusal("CgxEnvironment(launcher=\"", *request.launcher,
                  "\") was given, but this process has none of that launcher's variables. Start it with that "
                  "launcher, or leave the argument out.");
  }
  return alone();
}

Found find_with_overrides(const Variables& variables, const Request& request) {
  Found found;
  try {
    found = find_launcher(variables, request);
  } catch (const Refusal&) {
    if (request.launcher || !request.global_rank || !request.world_size) throw;
    found = alone();  // the arguments replace what was wrong
  }
  Clues& clues = found.clues;
  const auto differs = [](auto asked, auto told) { return asked && told && asked != told; };
  if (clues.one_per_node || clues.world_size == 1) {
    if (!request.global_rank && !request.world_size) return found;
    found = {"arguments", {}};
    if (request.world_size == 1) clues.rank = 0;
  } else if (differs(request.world_size, clues.world_size)) {
    // These describe other processes than ours, which may even come from several jobs.
    clues.local_rank = clues.local_size = clues.port = std::nullopt;
    clues.job.clear();
  }
  if (request.global_rank) clues.rank = request.global_rank;
  if (request.world_size) clues.world_size = request.world_size;
  return found;
}

// Turns one process per node into as many as the node has devices.
void plan_self_launch(Clues& clues, const Request& request) {
  if (!clues.num_nodes) clues.num_nodes = request.num_nodes;
  if (!clues.local_size) clues.local_size = request.devices;
  if (*clues.num_nodes > 1 && !clues.node_rank) {
    throw Refusal(
        "The job is to have ", *clues.num_nodes,
        " nodes (num_nodes), but no launcher started this process on several. Start it with srun, mpirun "
        "or torchrun, or set NODE_RANK and MASTER_ADDR on each node.");
  }
  clues.node_rank = clues.node_rank.value_or(0);
  if (*clues.node_rank >= *clues.num_nodes) {
    throw Refusal("The node rank is ", *clues.node_rank, ", but the job has ",
                  count_of(*clues.num_nodes, "node"), ". Pass num_nodes, and count NODE_RANK from 0.");
  }
  clues.rank = product(*clues.local_size, *clues.node_rank);
  clues.world_size = product(*clues.local_size, *clues.num_nodes);
  clues.local_rank = 0;
  clues.job.clear();
}

int settle_world_size(const Found& found, const Variables& variables, const Request& request) {
  const Clues& clues = found.clues;
  if (clues.world_size) return *clues.world_size;
  if (const auto exported = variables.count("WORLD_SIZE")) return *exported;
  // These assume equal nodes. If they are not, the roll call finds that the world sizes differ.
  if (request.num_nodes > 1) return product(clues.local_size.value_or(request.devices), request.num_nodes);
  if (clues.num_nodes && clues.local_size) return product(*clues.local_size, *clues.num_nodes);
  throw Refusal("The world size is unknown: the launcher (", found.launcher,
                ") gives a rank but not the number of processes. Export WORLD_SIZE, or pass "
                "CgxEnvironment(world_size=...).");
}

bool is_loopback_name(std::string_view host) {
  return host == "localhost" || host == "::1" || host.starts_with("127.");
}

// A MASTER_ADDR from the job script that cannot be right for this launch, whose own hosts are known.
bool is_stale(const Address& address, const Clues& clues) {
  if (clues.hosts.size() > 1 && is_loopback_name(address.host)) return true;
  return std::ranges::any_of(clues.unused_hosts,
                             [&](const auto& host) { return short_name(host) == short_name(address.host); });
}

// Below the ephemeral range, and clear of torchrun's defaults.
int port_for(std::string_view job) {
  if (job.empty()) return kTorchPort;
  std::uint32_t hash = 2166136261;  // FNV-1a: std::hash may differ between hosts
  for (const unsigned char byte : job) hash = (hash ^ byte) * 16777619;
  return 15000 + static_cast<int>(hash % 14000);
}

Venue choose_venue(const Launch& launch, const Clues& clues, const Variables& variables,
                   const Request& request) {
  const bool one_host = launch.local_size == launch.world_size;
  const bool lone = clues.one_per_node && one_host;
  auto address = request.main_address;
  if (!address && !lone) {
    address = variables.address("MASTER_ADDR");
    if (address && is_stale(*address, clues)) address.reset();
  }

  Venue venue;
  if (address) {
    venue.addresses = {address->host};
    venue.loopback_only = launch.launcher == "self" && one_host && address->host == "127.0.0.1";
  } else if (one_host && (launch.launcher != "slurm" || clues.hosts.empty())) {
    venue.addresses = {"127.0.0.1"};
    venue.on_main_host = venue.loopback_only = true;
  } else if (!clues.hosts.empty()) {
    venue.addresses = {clues.hosts[0]};
    venue.stand_in = clues.likely_main_address;
    venue.on_main_host = clues.on_main_host;
  }

  auto port = request.main_port;
  if (!port && address) port = address->port;
  // A lone worker of torchrun finds MASTER_PORT taken by its agent.
  if (!port && !(lone && variables.has("TORCHELASTIC_RUN_ID"))) {
    port = variables.port("MASTER_PORT");
    if (port == clues.ignored_port) port.reset();
  }
  venue.port = port.value_or(lone ? 0 : clues.port.value_or(port_for(launch.job)));
  venue.served_by_launcher = clues.serves_store && venue.port == variables.port("MASTER_PORT");
  return venue;
}

}  // namespace

int product(int per_node, int nodes) {
  if (std::int64_t{per_node} * nodes > kMaxWorldSize) {
    throw Refusal(count_of(nodes, "node"), " of ", count_of(per_node, "process"), " make a world size above ",
                  kMaxWorldSize, ". Check devices and num_nodes.");
  }
  return per_node * nodes;
}

Launch detect(const Variables& variables, const Request& request) {
  Found found = find_with_overrides(variables, request);
  Clues& clues = found.clues;
  if (!clues.one_per_node) {
    clues.world_size = settle_world_size(found, variables, request);
    if (!clues.rank) {
      throw Refusal("The world size is ", *clues.world_size,
                    ", but this process has no rank. Export RANK, or pass CgxEnvironment(global_rank=...).");
    }
    if (*clues.rank >= *clues.world_size) {
      throw Refusal("Rank ", *clues.rank, " is not below the world size ", *clues.world_size, " (from ",
                    found.launcher, "). The world size counts processes, not nodes, and ranks count from 0.");
    }
    if (clues.world_size == 1 && !request.world_size) found = alone();
  }
  if (clues.one_per_node) plan_self_launch(clues, request);

  Launch launch;
  launch.launcher = found.launcher;
  launch.job = clues.job;
  launch.rank = *clues.rank;
  launch.world_size = *clues.world_size;
  launch.local_rank = request.local_rank ? request.local_rank : clues.local_rank;
  launch.local_size = launch.world_size == 1 ? 1 : clues.local_size;
  launch.node_rank = clues.node_rank;
  launch.num_nodes = launch.local_size == launch.world_size ? 1 : clues.num_nodes;
  launch.venue = choose_venue(launch, clues, variables, request);
  launch.hosts = clues.hosts;
  launch.advice = clues.advice;
  launch.starts_others = clues.one_per_node && clues.local_size > 1;
  launch.ranks_set_by_hand = found.launcher == "variables" || found.launcher == "arguments";
  launch.can_ask_mpi = clues.is_mpi && launch.venue.addresses.empty();
  return launch;
}

std::optional<Launch> salvage(const Variables& variables, const Request& request) {
  // A real launcher gives all its processes the same fault. Variables set by hand can be wrong on just one.
  try {
    const auto address = request.main_address ? request.main_address : variables.address("MASTER_ADDR");
    if (!address || !variables.has("RANK")) return std::nullopt;
    const auto valid = [&](std::string_view name, int otherwise) {
      const auto value = to_integer(variables.text(name).value_or(""));
      return value >= 0 && value < kMaxWorldSize ? static_cast<int>(*value) : otherwise;
    };
    Launch launch;
    launch.launcher = "variables";
    launch.rank = valid("RANK", -1);
    launch.world_size = std::max(valid("WORLD_SIZE", 2), 1);
    launch.venue.addresses = {address->host};
    launch.venue.port = request.main_port.value_or(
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
  std::string choices;
  for (const auto& choice : distinct(names)) choices += (choices.empty() ? "" : ", ") + choice;
  throw std::invalid_argument(
      join("launcher is '", printable(name), "', but must be one of: ", choices, "."));
}

}  // namespace cgx::environments
