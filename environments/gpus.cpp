#include "environments/gpus.h"

#include <algorithm>

namespace cgx::environments {
namespace {

using Names = std::vector<std::string>;

bool is_uuid(const std::string& name) {
  return name.starts_with("GPU-") || name.starts_with("MIG-");
}

// Whether a control group hides the host's other GPUs and numbers this task's from 0.
bool is_renumbered(const Variables& variables, const Names& listed, std::size_t step_gpus) {
  for (std::size_t index = 0; index < listed.size(); ++index) {
    if (listed[index] != std::to_string(index)) return false;
  }
  if (variables.has("TORCHELASTIC_RUN_ID") || variables.has("CGX_SELF_LAUNCH")) return false;  // one task
  if (variables.has("JSM_NAMESPACE_RANK")) return listed.size() == 1;
  const auto on_node = variables.hint("SLURM_GPUS_ON_NODE").value_or(0);
  return variables.has("SLURM_GPUS_PER_TASK") || (listed.size() == 1 && (on_node > 1 || step_gpus > 1));
}

Names name_by_variables(const Variables& variables, std::size_t count, int rank) {
  Names names = variables.list("CUDA_VISIBLE_DEVICES");
  if (names.size() < count) names.clear();
  names.resize(std::min(names.size(), count));
  while (names.size() < count) names.push_back(std::to_string(names.size()));
  if (std::ranges::any_of(names, is_uuid)) return names;

  // Slurm's own numbers are the host's, whatever the control group makes of them.
  Names step_gpus = variables.list("SLURM_STEP_GPUS");
  if (step_gpus.size() == count && !std::ranges::is_permutation(names, step_gpus)) return step_gpus;
  if (step_gpus.size() != count && is_renumbered(variables, names, step_gpus.size())) {
    for (auto& name : names) name += concat(" of rank ", rank);
  }
  return names;
}

}  // namespace

Names name_gpus(const Variables& variables, const Names& uuids, int rank) {
  Names names = name_by_variables(variables, uuids.size(), rank);
  for (std::size_t index = 0; index < names.size(); ++index) {
    // The instances of a partitioned GPU may all report its UUID.
    if (!uuids[index].empty() && !names[index].starts_with("MIG-")) names[index] = uuids[index];
    // Processes that may share a GPU each count it as their own.
    if (variables.text("CGX_SHARE_GPU") == "1") names[index] = concat("rank ", rank, "'s ", names[index]);
    names[index] = printable(names[index]);
  }
  return names;
}

bool same_gpu(const std::string& one, const std::string& other) {
  if (one.starts_with("GPU-") && other.starts_with("GPU-"))
    return one.starts_with(other) || other.starts_with(one);
  return one == other;
}

}  // namespace cgx::environments
