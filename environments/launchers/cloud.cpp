#include <algorithm>
#include <iterator>

#include "environments/host_list.h"
#include "environments/launchers/launchers.h"

namespace cgx::environments {
namespace {

using Names = std::vector<std::string>;

// SageMaker's values are JSON without blanks, and their strings are plain names.
Names json_strings(std::string_view list) {
  return split(list, "[],\"");
}

// The hosts of these instance groups. Each group is an object in SM_RESOURCE_CONFIG with no other inside it.
Names hosts_of_groups(const Variables& variables, const Names& groups) {
  constexpr std::string_view kHostsKey = R"("hosts":[)";
  Names hosts;
  for (const std::string& object : variables.list("SM_RESOURCE_CONFIG", "{}")) {
    const auto is_this = [&](const std::string& group) {
      return object.find(concat(R"("instance_group_name":")", group, '"')) != std::string::npos;
    };
    const auto key = object.find(kHostsKey);
    if (key == std::string::npos || std::ranges::none_of(groups, is_this)) continue;
    const std::string list = object.substr(key + kHostsKey.size());
    std::ranges::move(json_strings(list.substr(0, list.find(']'))), std::back_inserter(hosts));
  }
  return listed_hosts("SM_RESOURCE_CONFIG", hosts);
}

Names all_sagemaker_hosts(const Variables& variables) {
  return listed_hosts("SM_HOSTS", json_strings(variables.text("SM_HOSTS").value_or("")));
}

LauncherInfo read_sagemaker(const Variables& variables) {
  const Names hosts = sagemaker_hosts(variables);
  const auto place = std::ranges::find(hosts, variables.text("SM_CURRENT_HOST").value_or(""));
  if (place == hosts.end()) throw Refusal("SM_CURRENT_HOST must name one of SM_HOSTS.");
  LauncherInfo info;
  info.hosts.names = hosts;
  info.node_rank = place - hosts.begin();
  info.num_nodes = hosts.size();
  info.unused_hosts = all_sagemaker_hosts(variables);
  std::erase_if(info.unused_hosts, [&](const auto& host) { return std::ranges::count(hosts, host) > 0; });
  return info;
}

LauncherInfo read_skypilot(const Variables& variables) {
  LauncherInfo info;
  if (const auto task = variables.text("SKYPILOT_TASK_ID")) info.job = "SkyPilot task " + *task;
  info.node_rank = variables.index("SKYPILOT_NODE_RANK");
  info.num_nodes = variables.count("SKYPILOT_NUM_NODES");
  if (const Names addresses = variables.list("SKYPILOT_NODE_IPS", kBlanks); !addresses.empty())
    info.hosts = Hosts::read([&] { return Names{parse_address("SKYPILOT_NODE_IPS", addresses[0]).host}; });
  return info;
}

LauncherInfo read_aws_batch(const Variables& variables) {
  constexpr std::string_view kAddress = "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS";
  const int node = *variables.index("AWS_BATCH_JOB_NODE_INDEX");
  const int main = variables.index("AWS_BATCH_JOB_MAIN_NODE_INDEX").value_or(0);
  LauncherInfo info;
  info.node_rank = node == main ? 0 : node + (node < main ? 1 : 0);
  info.num_nodes = variables.count("AWS_BATCH_JOB_NUM_NODES");
  // The main node is not told its own address.
  info.hosts =
      node == main && !variables.has(kAddress) ? Hosts{{"localhost"}} : Hosts::at(variables, kAddress);
  return info;
}

}  // namespace

// A job with several instance groups may name those that train together. Any other group is on its own.
std::vector<std::string> sagemaker_hosts(const Variables& variables) {
  Names groups = json_strings(variables.text("SM_DISTRIBUTION_INSTANCE_GROUPS").value_or(""));
  const std::string own = variables.text("SM_CURRENT_INSTANCE_GROUP").value_or("");
  if (!groups.empty() && std::ranges::count(groups, own) == 0) groups = {own};
  const Names hosts = hosts_of_groups(variables, groups);
  return hosts.empty() ? all_sagemaker_hosts(variables) : hosts;
}

// Services that run the command once on each node.
std::optional<LauncherInfo> read_cloud(const Variables& variables, const Request& /*request*/) {
  std::optional<LauncherInfo> info;
  if (variables.has("SM_HOSTS")) {
    info = read_sagemaker(variables);
  } else if (variables.has("SKYPILOT_NODE_RANK")) {
    info = read_skypilot(variables);
  } else if (variables.has("AWS_BATCH_JOB_NODE_INDEX")) {
    info = read_aws_batch(variables);
  }
  if (info) info->one_per_node = true;
  return info;
}

}  // namespace cgx::environments
