#include <algorithm>
#include <array>
#include <cstdint>

#include "environments/host_list.h"
#include "environments/launchers/launchers.h"

namespace cgx::environments {
namespace {

// Slurm numbers its own steps (batch, extern, interactive) from the top of 32 bits.
constexpr std::uint32_t kFirstReservedStep = 0xfffffff0;
constexpr std::uint32_t kBatchStep = 0xfffffffb;

// An id has 32 bits. From Slurm 26.05, a reserved step's is printed as a negative number.
std::optional<std::uint32_t> id_of(const Variables& variables, std::string_view name) {
  const auto id = variables.hint(name);
  return id >= INT32_MIN && id <= UINT32_MAX ? std::optional(static_cast<std::uint32_t>(*id)) : std::nullopt;
}

std::string_view job_variable(const Variables& variables) {
  return variables.first_of({"SLURM_JOB_ID", "SLURM_JOBID"});
}

std::optional<std::uint32_t> step_id(const Variables& variables) {
  return id_of(variables, variables.first_of({"SLURM_STEP_ID", "SLURM_STEPID"}));
}

Hosts hosts_of(const Variables& variables, std::string_view name) {
  const auto list = variables.text(name);
  return list ? Hosts::read([&] { return distinct(expand_host_list(name, *list)); }) : Hosts{};
}

bool is_shell(std::string_view command) {
  constexpr std::array<std::string_view, 8> kShells = {"bash", "sh",  "zsh",  "dash",
                                                       "ksh",  "csh", "tcsh", "fish"};
  return std::ranges::count(kShells, command.substr(command.rfind('/') + 1)) > 0;
}

// After `srun -n4 --pty bash`, what the user types runs once, whatever the size of the step.
bool typed_in_shell(const Variables& variables) {
  if (!variables.has("SLURM_PTY_PORT") || variables.hint("SLURM_PROCID") != 0) return false;
  const auto task = variables.hint("SLURM_TASK_PID");
  const auto words = task ? command_line_of(*task) : std::vector<std::string>();
  if (words.empty()) return is_shell(variables.text("SLURM_JOB_NAME").value_or(""));
  return is_shell(words[0]) &&
         std::all_of(words.begin() + 1, words.end(), [](const auto& word) { return word.starts_with('-'); });
}

// sbatch passes on all its caller's variables. So if a task submits a job, that job's script has the task's
// SLURM_STEP_ variables beside its own, and they seldom fit.
bool step_is_inherited(const Variables& variables) {
  if (variables.hint("SLURM_PROCID") != 0) return false;
  const auto tasks = variables.hint("SLURM_NTASKS");
  if (tasks && variables.hint("SLURM_STEP_NUM_TASKS") > tasks) return true;
  const auto node = variables.text("SLURMD_NODENAME");
  const auto hosts = hosts_of(variables, "SLURM_STEP_NODELIST").names;
  return node && !hosts.empty() && std::ranges::count(hosts, *node) == 0;
}

bool in_batch_script(const Variables& variables) {
  if (!variables.has("SLURM_PROCID")) return false;
  return step_id(variables).value_or(kBatchStep) == kBatchStep || step_is_inherited(variables);
}

// Counts that are packed as in "2(x3),1". Returns the count if all are equal.
std::optional<int> tasks_on_each_node(const Variables& variables, std::string_view name) {
  std::optional<int> count;
  for (const std::string& run : variables.list(name)) {
    const auto tasks = to_integer(run.substr(0, run.find("(x")));
    if (tasks < 1 || tasks > kMaxWorldSize || (count && count != tasks)) return std::nullopt;
    count = *tasks;
  }
  return count;
}

std::optional<int> local_size(const Variables& variables) {
  const auto ranks = variables.list("SLURM_GTIDS");
  if (!ranks.empty()) return ranks.size();
  // A heterogeneous job sorts the counts but not SLURM_NODEID, so only equal counts can be trusted.
  return tasks_on_each_node(variables, "SLURM_STEP_TASKS_PER_NODE");
}

}  // namespace

bool in_slurm_step(const Variables& variables) {
  if (!variables.has("SLURM_PROCID")) return false;
  const auto step = step_id(variables);
  if (step ? *step >= kFirstReservedStep : !variables.has("SLURM_STEP_NUM_TASKS")) return false;
  return !typed_in_shell(variables) && !step_is_inherited(variables);
}

std::optional<std::string> slurm_step(const Variables& variables) {
  const auto step = step_id(variables);
  if (!step || *step >= kFirstReservedStep) return std::nullopt;
  return concat("step ", variables.text(job_variable(variables)).value_or("0"), ".", *step);
}

bool has_inherited_slurms_pmi(const Variables& variables) {
  // Another launcher, if it was started here, has replaced the rank, the size or the job's id.
  const bool is_first = variables.hint(variables.first_of({"PMI_RANK", "PMIX_RANK", "PALS_RANKID"})) == 0;
  if (!in_batch_script(variables) && !(typed_in_shell(variables) && is_first)) return false;
  if (variables.has("PMI_SIZE") && variables.text("PMI_SIZE") != variables.text("SLURM_STEP_NUM_TASKS"))
    return false;
  // Slurm's ids are "JOB.STEP" and "slurm.pmix.JOB.STEP".
  const auto id = variables.list(variables.first_of({"PALS_APID", "PMIX_NAMESPACE", "PMI_JOBID"}), ".");
  return id.size() == 2 ? to_integer(id[0]) && to_integer(id[1]) : id.size() == 4 && id[0] == "slurm";
}

std::optional<LauncherInfo> read_slurm(const Variables& variables, const Request& request) {
  // Naming the launcher vouches for a step whose SLURM_STEP_ variables a container has dropped.
  if (!(request.launcher ? variables.has("SLURM_PROCID") : in_slurm_step(variables))) return std::nullopt;
  LauncherInfo info =
      read_ranks(variables, "SLURM_PROCID", variables.first_of({"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"}),
                 "SLURM_LOCALID", "");
  const std::int64_t step = step_id(variables).value_or(0);
  info.job = concat("Slurm step ", variables.text(job_variable(variables)).value_or("0"), ".", step);
  info.local_size = local_size(variables);
  info.node_rank = variables.index_hint("SLURM_NODEID");
  info.hosts = hosts_of(variables,
                        variables.first_of({"SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"}));
  if (!info.hosts.names.empty()) info.num_nodes = info.hosts.names.size();

  auto used = info.hosts.names;
  std::ranges::sort(used);
  if (!used.empty()) info.unused_hosts = slurm_allocation(variables).hosts.names;
  std::erase_if(info.unused_hosts, [&](const auto& host) { return std::ranges::binary_search(used, host); });
  // Rank 0 need not be on the first host, so the place in the list decides who serves.
  if (const auto node = variables.text("SLURMD_NODENAME"); node && std::ranges::binary_search(used, *node)) {
    info.on_main_host = *node == info.hosts.names[0];
  }
  // A node's name need not resolve. In a batch job srun runs on the first node, and tells its address.
  if (info.unused_hosts.empty())
    info.likely_main_address = variables.text("SLURM_LAUNCH_NODE_IPADDR").value_or("");

  if (const std::optional<std::int64_t> job = id_of(variables, job_variable(variables))) {
    // Not a hash: neighbouring jobs, steps and array tasks are then certain to differ.
    info.port = 15000 + (*job * 97 + step) % 14000;
    info.ignored_port = 61000 + *job % 4536;  // Enroot's hook gives this one to every step of a job
  }
  return info;
}

Allocation slurm_allocation(const Variables& variables) {
  const auto job = variables.text(job_variable(variables));
  if (!job) return {};
  return {concat("Slurm job ", *job),
          hosts_of(variables, variables.first_of({"SLURM_JOB_NODELIST", "SLURM_NODELIST"}))};
}

bool can_requeue(const Launch& launch, const Variables& variables) {
  // Without SLURM_NTASKS, or with these names, Lightning would not resume: the job would start afresh for
  // ever.
  const auto name = variables.text("SLURM_JOB_NAME");
  if (!variables.has("SLURM_NTASKS") || name == "bash" || name == "interactive") return false;
  if (variables.has("TORCHELASTIC_RUN_ID")) return false;
  if (in_slurm_step(variables)) return launch.launcher == "slurm" || launch.launcher == "self";
  return in_batch_script(variables) && (launch.launcher == "slurm" || launch.world_size == 1);
}

void check_srun_not_forgotten(const Variables& variables) {
  if (!in_batch_script(variables)) return;
  const int nodes =
      variables.count_hint(variables.first_of({"SLURM_JOB_NUM_NODES", "SLURM_NNODES"})).value_or(1);
  const int per_node = tasks_on_each_node(variables, "SLURM_NTASKS_PER_NODE").value_or(1);
  const std::int64_t tasks = variables.count_hint("SLURM_NTASKS").value_or(0);
  const auto asked = tasks > 0 ? tasks : std::int64_t{nodes} * per_node;
  if (asked == 1 && nodes == 1) return;
  throw Refusal(
      "This Slurm job has ", count_of(asked, "task"), " on ", count_of(nodes, "node"),
      ", but its batch script started one process without srun. Write `srun python ...`. To use this "
      "node alone, pass CgxEnvironment(launcher=\"self\").");
}

}  // namespace cgx::environments
