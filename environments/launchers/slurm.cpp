#include <algorithm>
#include <array>

#include "environments/host_list.h"
#include "environments/launchers/launchers.h"

namespace cgx::environments {
namespace {

// Slurm numbers its own steps (batch, extern, interactive) from the top of 32 bits.
constexpr std::int64_t kFirstReservedStep = 0xfffffff0;

std::optional<std::int64_t> id_of(const Variables& variables, std::string_view name) {
  const auto text = variables.text(name);
  if (!text) return std::nullopt;
  const auto id = to_integer(*text);
  if (!id || *id < 0 || *id > 0xffffffff) {
    throw Refusal(name, " is '", printable(*text), "', but must be a whole number from 0 to 4294967295.");
  }
  return id;
}

std::optional<std::int64_t> job_id(const Variables& variables) {
  return id_of(variables, variables.first_of({"SLURM_JOB_ID", "SLURM_JOBID"}));
}

std::optional<std::int64_t> step_id(const Variables& variables) {
  return id_of(variables, variables.first_of({"SLURM_STEP_ID", "SLURM_STEPID"}));
}

std::vector<std::string> hosts_of(const Variables& variables, std::string_view name) {
  const auto list = variables.text(name);
  return list ? distinct(expand_host_list(name, *list)) : std::vector<std::string>{};
}

bool is_shell(std::string_view command) {
  constexpr std::array<std::string_view, 8> kShells = {"bash", "sh",  "zsh",  "dash",
                                                       "ksh",  "csh", "tcsh", "fish"};
  return std::ranges::count(kShells, command.substr(command.rfind('/') + 1)) > 0;
}

// After `srun -n4 --pty bash`, what the user types runs once, whatever the size of the step.
bool typed_in_shell(const Variables& variables) {
  if (!variables.has("SLURM_PTY_PORT") || variables.index("SLURM_PROCID") != 0) return false;
  const auto task = variables.hint("SLURM_TASK_PID");
  const auto words =
      split(task ? read_file(concat("/proc/", *task, "/cmdline")) : "", std::string_view("\0", 1));
  if (words.empty()) return is_shell(variables.text("SLURM_JOB_NAME").value_or(""));
  return is_shell(words[0]) &&
         std::all_of(words.begin() + 1, words.end(), [](const auto& word) { return word.starts_with('-'); });
}

bool in_batch_script(const Variables& variables) {
  return variables.has("SLURM_PROCID") && !step_id(variables);
}

// Counts that are packed as in "2(x3),1".
std::vector<int> tasks_per_node(const Variables& variables) {
  constexpr std::string_view kName = "SLURM_STEP_TASKS_PER_NODE";
  std::vector<int> counts;
  for (const std::string& run : variables.list(kName)) {
    const auto open = run.ends_with(')') ? run.find("(x") : std::string::npos;
    const auto nodes = open == std::string::npos ? "1" : run.substr(open + 2, run.size() - open - 3);
    const int room = kMaxWorldSize - static_cast<int>(counts.size());
    counts.insert(counts.end(), parse_integer(concat("A repeat count in ", kName), nodes, 1, room),
                  parse_integer(concat("A count in ", kName), run.substr(0, open), 0, kMaxWorldSize));
  }
  return counts;
}

std::optional<int> local_size(const Variables& variables) {
  const auto ranks = variables.list("SLURM_GTIDS");
  if (!ranks.empty()) return ranks.size();
  // A heterogeneous job sorts the counts but not SLURM_NODEID, so only equal counts can be trusted.
  const auto counts = tasks_per_node(variables);
  if (counts.empty() || counts[0] == 0) return std::nullopt;
  if (std::ranges::min(counts) != std::ranges::max(counts)) return std::nullopt;
  return counts[0];
}

}  // namespace

bool in_slurm_step(const Variables& variables) {
  if (!variables.has("SLURM_PROCID")) return false;
  const auto step = step_id(variables);
  if (step ? *step >= kFirstReservedStep : !variables.has("SLURM_STEP_NUM_TASKS")) return false;
  return !typed_in_shell(variables);
}

std::optional<LauncherInfo> read_slurm(const Variables& variables, const Request& request) {
  // Naming the launcher vouches for a step whose SLURM_STEP_ variables a container has dropped.
  if (!(request.launcher ? variables.has("SLURM_PROCID") : in_slurm_step(variables))) return std::nullopt;
  const auto job = job_id(variables).value_or(0);
  const auto step = step_id(variables).value_or(0);

  LauncherInfo info =
      read_ranks(variables, "SLURM_PROCID", variables.first_of({"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"}),
                 "SLURM_LOCALID", "");
  info.job = concat("Slurm step ", job, ".", step);
  info.local_size = local_size(variables);
  info.node_rank = variables.index("SLURM_NODEID");
  info.hosts = hosts_of(variables,
                        variables.first_of({"SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"}));
  if (!info.hosts.empty()) info.num_nodes = info.hosts.size();

  auto used = info.hosts;
  std::ranges::sort(used);
  info.unused_hosts = slurm_allocation(variables).hosts;
  std::erase_if(info.unused_hosts, [&](const auto& host) { return std::ranges::binary_search(used, host); });
  // Rank 0 need not be on the first host, so the place in the list decides who serves.
  if (const auto node = variables.text("SLURMD_NODENAME"); node && std::ranges::binary_search(used, *node)) {
    info.on_main_host = *node == info.hosts[0];
  }
  // A node's name need not resolve. In a batch job srun runs on the first node, and tells its address.
  if (info.unused_hosts.empty())
    info.likely_main_address = variables.text("SLURM_LAUNCH_NODE_IPADDR").value_or("");

  // Not a hash: neighbouring jobs, steps and array tasks are then certain to differ.
  info.port = 15000 + (job * 97 + step) % 14000;
  info.ignored_port = 61000 + job % 4536;  // Enroot's hook gives this one to every step of a job
  return info;
}

Allocation slurm_allocation(const Variables& variables) {
  const auto job = job_id(variables);
  if (!job) return {};
  return {concat("Slurm job ", *job),
          hosts_of(variables, variables.first_of({"SLURM_JOB_NODELIST", "SLURM_NODELIST"}))};
}

bool can_requeue(const Launch& launch, const Variables& variables) {
  // Without SLURM_NTASKS Lightning would not resume, and the job would start afresh for ever.
  if (!variables.has("SLURM_NTASKS") || variables.has("TORCHELASTIC_RUN_ID")) return false;
  if (in_slurm_step(variables)) return launch.launcher == "slurm" || launch.launcher == "self";
  return in_batch_script(variables) && (launch.launcher == "slurm" || launch.world_size == 1);
}

void check_srun_not_forgotten(const Variables& variables) {
  if (!in_batch_script(variables)) return;
  const int nodes = variables.count(variables.first_of({"SLURM_JOB_NUM_NODES", "SLURM_NNODES"})).value_or(1);
  const int per_node = variables.count("SLURM_NTASKS_PER_NODE").value_or(1);
  const std::int64_t tasks = variables.count("SLURM_NTASKS").value_or(0);
  const auto asked = tasks > 0 ? tasks : std::int64_t{nodes} * per_node;
  if (asked == 1 && nodes == 1) return;
  throw Refusal(
      "This Slurm job has ", count_of(asked, "task"), " on ", count_of(nodes, "node"),
      ", but its batch script started one process without srun. Write `srun python ...`. To use this "
      "node alone, pass CgxEnvironment(launcher=\"self\").");
}

}  // namespace cgx::environments
