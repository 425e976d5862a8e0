#include "environments/host_list.h"
#include "environments/launchers/launchers.h"

namespace cgx::environments {
namespace {

std::vector<std::string> lsf_hosts(const Variables& variables) {
  if (const auto pairs = variables.text("LSB_MCPU_HOSTS")) {
    const auto words = split(*pairs, kBlanks);
    std::vector<std::string> hosts;
    for (std::size_t index = 0; index < words.size(); index += 2) {
      if (index + 1 == words.size() || !to_integer(words[index + 1])) {
        throw Refusal("LSB_MCPU_HOSTS is '", printable(*pairs),
                      "', but must be pairs of a host and a count.");
      }
      hosts.push_back(words[index]);
    }
    return listed_hosts("LSB_MCPU_HOSTS", hosts);
  }
  if (variables.has("LSB_HOSTS")) return listed_hosts("LSB_HOSTS", variables.list("LSB_HOSTS", kBlanks));
  return read_host_file(variables, variables.first_of({"LSB_DJOB_RANKFILE", "LSB_DJOB_HOSTFILE"}));
}

}  // namespace

Allocation lsf_allocation(const Variables& variables) {
  const auto id = variables.text("LSB_JOBID");
  if (!id) return {};
  const auto element = variables.text("LSB_JOBINDEX").value_or("0");  // an array's elements share the id
  return {concat("LSF job ", *id, element == "0" ? "" : "[" + element + "]"),
          Hosts::read([&] { return lsf_hosts(variables); })};
}

std::optional<LauncherInfo> read_jsrun(const Variables& variables, const Request& /*request*/) {
  if (!variables.has("JSM_NAMESPACE_RANK")) return std::nullopt;
  Allocation allocation = lsf_allocation(variables);
  // The list opens with the launch node, which runs no task.
  if (auto& names = allocation.hosts.names; names.size() > 1) names.erase(names.begin());
  LauncherInfo info = read_ranks(variables, "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE",
                                 "JSM_NAMESPACE_LOCAL_RANK", "JSM_NAMESPACE_LOCAL_SIZE");
  info.job = concat("jsrun ", variables.text("PMIX_NAMESPACE").value_or("step"), " in ", allocation.job);
  info.hosts = allocation.hosts;
  return info;
}

std::optional<LauncherInfo> read_blaunch(const Variables& variables, const Request& /*request*/) {
  const auto task = variables.count("LSF_PM_TASKID");  // counts from 1
  if (!task) return std::nullopt;
  const Allocation allocation = lsf_allocation(variables);
  LauncherInfo info;
  info.job = allocation.job;
  info.rank = *task - 1;
  // Slots are processors, so their number is only a guess at the number of tasks.
  info.world_size = variables.count(variables.hint("WORLD_SIZE") > 1 ? "WORLD_SIZE" : "LSB_DJOB_NUMPROC");
  info.hosts = allocation.hosts;
  if (!info.hosts.names.empty()) info.num_nodes = info.hosts.names.size();
  info.advice = "If blaunch starts fewer tasks than the LSF job has slots, export WORLD_SIZE.";
  return info;
}

}  // namespace cgx::environments
