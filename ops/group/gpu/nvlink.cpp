#include "ops/group/gpu/nvlink.h"

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <set>

#include "base/log.h"
#include "base/variables.h"
#include "ops/group/description.h"
#include "ops/group/gpu/kernel.h"

namespace cgx::group {
namespace {

constexpr unsigned kMostLinks = 36;
constexpr std::int64_t kSwitch = -1;

// The PCI address of a GPU, and then that of the far end of each of its links. Zero stands for none.
using NvLinks = std::array<std::int64_t, 1 + kMostLinks>;

// nvmlPciInfo_t. NVML comes with the driver, but its header does not.
struct PciInfo {
  std::array<char, 16> legacy_bus_id;
  unsigned domain, bus, device, device_id, subsystem_id;
  std::array<char, 32> bus_id;

  std::int64_t address() const { return 1 + (std::int64_t{domain} << 16 | bus << 8 | device); }
};

// Returns whether the function is there and has succeeded.
template <typename... Arguments>
bool call_nvml(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  void* const function = library != nullptr ? dlsym(library, name) : nullptr;
  return function != nullptr && reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
}

NvLinks read_links(const std::string& bus_id) {
  NvLinks links{};
  void* gpu = nullptr;
  PciInfo pci{};
  if (!call_nvml("nvmlInit_v2") || !call_nvml("nvmlDeviceGetHandleByPciBusId_v2", bus_id.c_str(), &gpu) ||
      !call_nvml("nvmlDeviceGetPciInfo_v3", gpu, &pci)) {
    log_line("warning: NVML cannot tell whether GPU " + bus_id +
             " has NVLink, so it counts as having none. If it has, set CGX_INTRA_COMPRESS=0");
    return links;
  }
  links[0] = pci.address();

  // NCCL does not use the links of a partitioned GPU, nor any once its peer-to-peer path is off.
  unsigned mig = 0;
  unsigned pending_mig = 0;
  call_nvml("nvmlDeviceGetMigMode", gpu, &mig, &pending_mig);
  const Variables variables;
  if (mig != 0 || variables.hint("NCCL_P2P_DISABLE") == 1 || variables.text("NCCL_P2P_LEVEL") == "LOC")
    return links;

  constexpr unsigned kToGpu = 0;
  constexpr unsigned kToCpu = 1;
  for (unsigned link = 0; link < kMostLinks; ++link) {
    unsigned is_up = 0;
    unsigned type = kToGpu;
    if (!call_nvml("nvmlDeviceGetNvLinkState", gpu, link, &is_up) || is_up == 0) continue;
    call_nvml("nvmlDeviceGetNvLinkRemoteDeviceType", gpu, link, &type);
    // What a virtual machine cannot see is a switch, as NCCL also assumes.
    if (type != kToGpu && type != kToCpu) links[1 + link] = kSwitch;
    if (type == kToGpu && call_nvml("nvmlDeviceGetNvLinkRemotePciInfo_v2", gpu, link, &pci)) {
      links[1 + link] = pci.address();
    }
  }
  return links;
}

// Whether links lead from the first of these ranks to all the others, by way of each other or a switch.
bool are_joined(const std::vector<int>& ranks, const NvLinks* links_by_rank) {
  std::set<std::int64_t> addresses;
  for (const int rank : ranks) addresses.insert(links_by_rank[rank][0]);
  if (ranks.size() < 2 || addresses.size() < ranks.size()) return false;  // or some share a GPU

  std::set<std::int64_t> reached = {*addresses.begin()};
  for (std::size_t round = 0; round < ranks.size(); ++round) {
    for (const int rank : ranks) {
      const NvLinks& links = links_by_rank[rank];
      if (std::ranges::none_of(links, [&](std::int64_t end) { return end != 0 && reached.contains(end); }))
        continue;
      std::ranges::copy_if(links, std::inserter(reached, reached.end()),
                           [&](std::int64_t end) { return end == kSwitch || addresses.contains(end); });
    }
  }
  return !addresses.contains(0) && std::ranges::includes(reached, addresses);
}

}  // namespace

bool find_nvlink(Group& group, c10::Device device) {
  const std::vector<std::vector<int>> hosts = group.membership().hosts();
  if (std::ssize(hosts) == group.membership().size() || !is_gpu(device.type())) return false;
  const c10::DeviceGuard guard(device);
  NvLinks own = read_links(driver_for(device.type()).pci_bus_id(device.index()));

  const at::Tensor ours = at::tensor(at::IntArrayRef(own));
  const at::Tensor all = ours.repeat(group.membership().size());
  group
      .run({.call = describe_call("the search for NVLink, before the first compressed all_reduce"),
            .type = c10d::OpType::_ALLGATHER_BASE,
            .inputs = {ours},
            .outputs = {all},
            .issue = [to = all, from = ours](
                         c10d::Backend& gloo,
                         Staging& /*staging*/) mutable { return gloo._allgather_base(to, from); }})
      ->wait();
  const auto* links = static_cast<const NvLinks*>(all.const_data_ptr());
  return std::ranges::any_of(hosts, [&](const std::vector<int>& ranks) { return are_joined(ranks, links); });
}

}  // namespace cgx::group
