#include "environments/gpus.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "base/hash.h"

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
  if (const auto per_task = variables.hint("SLURM_GPUS_PER_TASK")) return std::ssize(listed) <= *per_task;
  return variables.has("SLURM_GPUS_PER_TASK") || (listed.size() == 1 && (on_node > 1 || step_gpus > 1));
}

Names name_by_variables(const Variables& variables, Names names, int rank) {
  const std::size_t count = names.size();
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

std::vector<Gpu> identify_gpus(const Variables& variables, const Names& uuids, int rank) {
  Names numbers = variables.list("CUDA_VISIBLE_DEVICES");
  if (numbers.size() < uuids.size()) numbers.clear();
  numbers.resize(std::min(numbers.size(), uuids.size()));
  while (numbers.size() < uuids.size()) numbers.push_back(std::to_string(numbers.size()));

  std::vector<Gpu> gpus;
  for (const std::string& name : name_by_variables(variables, numbers, rank)) {
    const int index = std::ssize(gpus);
    const std::string& uuid = uuids[index];
    Gpu& gpu = gpus.emplace_back(Gpu{index, printable(name), printable(numbers[index])});
    // The driver gives a MIG instance either its own UUID or its GPU's.
    if (!name.starts_with("MIG-")) {
      if (!uuid.empty()) gpu.name = uuid;
    } else if (is_uuid(uuid) && !uuid.substr(4).starts_with(name.substr(4))) {
      gpu.parent = uuid.substr(4);
    }
  }
  return gpus;
}

std::uint64_t hash_of_usable_devices(const std::string& directory) {
  std::uint64_t hash = 0;
  for (const std::string& place : {directory, directory + "/nvidia-caps"}) {  // the second is for MIG
    std::error_code no_such_directory;
    for (const auto& file : std::filesystem::directory_iterator(place, no_such_directory)) {
      const std::string name = file.path().filename();
      const bool is_gpu = name.starts_with("nvidia") && name.back() >= '0' && name.back() <= '9';
      if (is_gpu && access(file.path().c_str(), R_OK) == 0) hash += hash_of(name);
    }
  }
  return hash;
}

// CUDA_VISIBLE_DEVICES may abbreviate a UUID.
bool is_same_gpu(const Gpu& one, const Gpu& other) {
  if (!one.name.starts_with("GPU-") || !other.name.starts_with("GPU-")) return one.name == other.name;
  return one.name.starts_with(other.name) || other.name.starts_with(one.name);
}

bool may_be_parts_of_one_gpu(const Gpu& one, const Gpu& other) {
  return one.name.starts_with("MIG-") && other.name.starts_with("MIG-") &&
         (one.parent.empty() || other.parent.empty() || one.parent == other.parent);
}

bool are_numbered_apart(const Gpu& one, const Gpu& other) {
  return one.number == other.number && !is_same_gpu(one, other);
}

}  // namespace cgx::environments
