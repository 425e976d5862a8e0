#include <algorithm>

#include "environments/host_list.h"
#include "environments/launchers/launchers.h"

namespace cgx::environments {
namespace {

LauncherInfo read_sagemaker(const Variables& variables) {
  LauncherInfo info;
  info.hosts = listed_hosts("SM_HOSTS", split(*variables.text("SM_HOSTS"), "[],\""));  // a JSON list
  const auto place = std::ranges::find(info.hosts, variables.text("SM_CURRENT_HOST").value_or(""));
  if (place == info.hosts.end()) throw Refusal("SM_CURRENT_HOST must name one of SM_HOSTS.");
  info.node_rank = place - info.hosts.begin();
  info.num_nodes = info.hosts.size();
  return info;
}

LauncherInfo read_skypilot(const Variables& variables) {
  LauncherInfo info;
  info.node_rank = variables.index("SKYPILOT_NODE_RANK");
  info.num_nodes = variables.count("SKYPILOT_NUM_NODES");
  const auto addresses = variables.list("SKYPILOT_NODE_IPS", kBlanks);
  if (!addresses.empty()) info.hosts = {parse_address("SKYPILOT_NODE_IPS", addresses[0]).host};
  return info;
}

LauncherInfo read_aws_batch(const Variables& variables) {
  const int node = *variables.index("AWS_BATCH_JOB_NODE_INDEX");
  const int main = variables.index("AWS_BATCH_JOB_MAIN_NODE_INDEX").value_or(0);
  LauncherInfo info;
  info.node_rank = node == main ? 0 : node + (node < main ? 1 : 0);
  info.num_nodes = variables.count("AWS_BATCH_JOB_NUM_NODES");
  const auto address = variables.address("AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS");
  if (address) info.hosts = {address->host};
  if (!address && node == main) info.hosts = {"localhost"};  // the main node is not told its own address
  return info;
}

}  // namespace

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
