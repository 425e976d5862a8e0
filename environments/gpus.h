#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "base/variables.h"

namespace cgx::environments {

inline constexpr int kMaxGpus = 1024;

// A GPU, or an instance of one that MIG has partitioned, as one process sees it.
struct Gpu {
  int index = 0;         // among those that the process sees
  std::string name;      // two processes of a host use one name for one GPU, and only then
  std::string number{};  // what CUDA_VISIBLE_DEVICES calls it, or would
  std::string parent{};  // of a MIG instance: its GPU's UUID, if the driver tells

  auto fields() { return std::tie(index, name, number, parent); }
  bool is_valid() const { return index >= 0 && index < kMaxGpus; }
};

// `uuids` has an entry per visible GPU, from the driver. Where that is empty, as in a plan without GPUs, the
// variables tell the GPUs apart.
std::vector<Gpu> identify_gpus(const Variables& variables, const std::vector<std::string>& uuids, int rank);

// A hash of the names of the GPUs' device files that this process may use. Control groups and containers
// limit those; CUDA_VISIBLE_DEVICES does not.
std::uint64_t hash_of_usable_devices(const std::string& directory = "/dev");

// These compare the GPUs of two processes of one host.
bool is_same_gpu(const Gpu& one, const Gpu& other);
bool may_be_parts_of_one_gpu(const Gpu& one, const Gpu& other);

// CUDA numbers the GPUs that a process may use. So if one number means two GPUs, the processes may not use
// the same ones.
bool are_numbered_apart(const Gpu& one, const Gpu& other);

}  // namespace cgx::environments
