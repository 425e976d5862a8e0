#include "environments/report.h"

#include <unistd.h>

#include <algorithm>
#include <numeric>

#include "base/socket.h"
#include "environments/libraries.h"
#include "ops/codec/settings.h"

namespace cgx::environments {
namespace {

std::vector<int> first_numbers(std::size_t count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

std::vector<int> usable_gpus(const Launch& launch, const Request& request, const Devices& devices) {
  const int visible = static_cast<int>(devices.uuids.size());
  if (visible == 0) return {};
  // Lightning checks `devices` against the visible GPUs, except where torchrun shows each process one.
  const bool is_virtual = visible == 1 && launch.launcher == "torchrun";
  if (!is_virtual && std::ranges::any_of(devices.chosen, [&](int index) { return index >= visible; })) {
    throw Refusal("devices=", devices.chosen.size(), " asks for more than the ", count_of(visible, "GPU"),
                  " that this process sees, which Lightning rejects. Leave `devices` out.");
  }
  if (request.device_index) {
    if (*request.device_index < visible) return {*request.device_index};
    throw Refusal("device_index is ", *request.device_index, ", but this process sees ",
                  count_of(visible, "GPU"), ". It counts from 0 among the visible ones.");
  }
  // A count gives way to the launcher's. A list, as in devices=[2, 3], is kept.
  const bool is_count = devices.chosen == first_numbers(devices.chosen.size());
  return is_count || is_virtual ? first_numbers(visible) : devices.chosen;
}

}  // namespace

Report make_report(const Launch& launch, const Request& request, const Variables& variables,
                   const Devices& devices) {
  Report self;
  self.format_version = codec::kFormatVersion;
  self.rank = launch.rank;
  self.world_size = launch.world_size;
  self.local_rank = launch.local_rank.value_or(kNone);
  self.local_rank_is_fixed = request.local_rank && launch.local_rank;
  self.pid = getpid();
  self.token = random_token();
  self.host = host_name();
  self.machine = machine_id();
  self.uses_nccl = variables.text("CGX_SHARE_GPU") != "1";
  self.nccl_takes_mig = nccl_takes_mig(variables, devices.nccl_version);
  self.usable_devices = hash_of_usable_devices();
  try {
    const std::vector<Gpu> visible = identify_gpus(variables, devices.uuids, launch.rank);
    for (const Gpu& gpu : visible) self.visible_gpus.push_back(gpu.name);
    for (const int index : usable_gpus(launch, request, devices)) {
      Gpu& gpu = self.gpus.emplace_back(visible.at(index));
      // Processes that may share a GPU each count it as their own.
      if (!self.uses_nccl) gpu.name = concat("rank ", launch.rank, "'s ", gpu.name);
    }
  } catch (const Refusal& refusal) {
    self.problem = refusal.what();
  }
  return self;
}

std::string describe(const Launch& launch, const Request& request, const JobLayout& layout) {
  const auto size =
      concat(count_of(layout.placements.size(), "process"), " on ", count_of(layout.hosts.size(), "node"));
  auto text = concat(size, " (launcher: ", launch.launcher, ")\n", describe(layout));
  const bool as_asked = std::int64_t{request.devices} * request.num_nodes == launch.world_size &&
                        request.num_nodes == std::ssize(layout.hosts);
  if (!as_asked) {
    text += concat("\nThe launcher started ", size, ", which overrides devices=", request.devices,
                   " and num_nodes=", request.num_nodes, ".");
  }
  return text;
}

std::string describe_idle_gpus(const Launch& launch, const JobLayout& layout) {
  constexpr std::size_t kMostHosts = 8;
  std::vector<std::string> counts;
  for (std::size_t node = 0; node < layout.idle_gpus.size(); ++node) {
    if (layout.idle_gpus[node] > 0)
      counts.push_back(concat(layout.idle_gpus[node], " on ", layout.hosts[node]));
  }
  if (counts.empty()) return "";
  const char* fix = "start one process per GPU, and let `devices` include them";
  if (launch.launcher == "slurm")
    fix = "start one task per GPU: make --ntasks-per-node and --gpus-per-node equal";
  if (launch.launcher == "self") fix = "raise `devices`";
  const bool may_count_nodes =
      launch.launcher == "variables" && layout.placements.size() == layout.hosts.size();
  return concat("Visible GPUs are idle, as no rank took them: ", join(counts, ", ", kMostHosts),
                ". To use them, ", fix, ".",
                may_count_nodes ? concat(" If RANK counts nodes, pass num_nodes=", layout.hosts.size(),
                                         ", and each node starts its own processes.")
                                : "");
}

}  // namespace cgx::environments
