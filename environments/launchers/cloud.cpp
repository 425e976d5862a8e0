#include <algorithm>

#include "environments/host_list.h"
#include "environments/launchers/launchers.h"

namespace cgx::environments {
namespace {

Clues read_sagemaker(const Variables& variables) {
  Clues clues;
  clues.hosts = listed_hosts("SM_HOSTS", split(*variables.text("SM_HOSTS"), "[],\""));  // a JSON list
  const auto place = std::ranges::find(clues.hosts, variables.text("SM_CURRENT_HOST").value_or(""));
  if (place == clues.hosts.end()) throw Refusal("SM_CURRENT_HOST must name one of SM_HOSTS.");
  clues.node_rank = place - clues.hosts.begin();
  clues.num_nodes = clues.hosts.size();
  return clues;
}

Clues read_skypilot(const Variables& variables) {
  Clues clues;
  clues.node_rank = variables.index("SKYPILOT_NODE_RANK");
  clues.num_nodes = variables.count("SKYPILOT_NUM_NODES");
  const auto addresses = split(variables.text("SKYPILOT_NODE_IPS").value_or(""), kBlanks);
  if (!addresses.empty()) clues.hosts = {parse_address("SKYPILOT_NODE_IPS", addresses[0]).host};
  return clues;
}

Clues read_aws_batch(const Variables& variables) {
  const int node = *variables.index("AWS_BATCH_JOB_NODE_INDEX");
  const int main = variables.index("AWS_BATCH_JOB_MAIN_NODE_INDEX").value_or(0);
  Clues clues;
  clues.node_rank = node == main ? 0 : node + (node < main ? 1 : 0);
  clues.num_nodes = variables.count("AWS_BATCH_JOB_NUM_NODES");
  const auto address = variables.address("AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS");
  if (address) clues.hosts = {address->host};
  if (!address && node == main) clues.hosts = {"localhost"};  // the main node is not told its own address
  return clues;
}

}  // namespace

// Services that run the command once on each node.
std::optional<Clues> read_cloud(const Variables& variables, const Request& /*request*/) {
  std::optional<Clues> clues;
  if (variables.has("SM_HOSTS")) {
    clues = read_sagemaker(variables);
  } else if (variables.has("SKYPILOT_NODE_RANK")) {
    clues = read_skypilot(variables);
  } else if (variables.has("AWS_BATCH_JOB_NODE_INDEX")) {
    clues = read_aws_batch(variables);
  }
  if (clues) clues->one_per_node = true;
  return clues;
}

}  // namespace cgx::environments
