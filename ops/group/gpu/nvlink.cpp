#include "ops/group/gpu/nvlink.h"

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <bit>
#include <set>
#include <span>

#include "base/log.h"
#include "base/variables.h"
#include "environments/libraries.h"
#include "ops/group/description.h"
#include "ops/group/gpu/kernel.h"

namespace cgx::group {
namespace {

constexpr unsigned kMostLinks = 36;
constexpr std::int64_t kSwitch = -1;

// What a rank knows of its GPU.
struct Wiring {
  // Its PCI address, and then that of the far end of each of its links. Zero stands for none.
  std::array<std::int64_t, 1 + kMostLinks> addresses{};
  // The cluster's id in two words, and the clique's. GPUs that agree in these are joined, even across hosts.
  std::array<std::int64_t, 3> fabric{};
};

// nvmlPciInfo_t. NVML comes with the driver, but its header does not.
struct PciInfo {
  std::array<char, 16> legacy_bus_id;
  unsigned domain, bus, device, device_id, subsystem_id;
  std::array<char, 32> bus_id;

  std::int64_t address() const { return 1 + (std::int64_t{domain} << 16 | bus << 8 | device); }
};

// nvmlGpuFabricInfo_v2_t.
struct FabricInfo {
  unsigned version = sizeof(FabricInfo) | 2U << 24;
  std::array<unsigned char, 16> cluster{};
  int status = 0;
  unsigned clique = 0;
  unsigned char state = 0;
  unsigned health = 0;
};

// Returns whether the function is there and has succeeded.
template <typename... Arguments>
bool call_nvml(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  void* const function = library != nullptr ? dlsym(library, name) : nullptr;
  return function != nullptr && reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
}

// Zeros unless the GPU has joined a fabric. Switches within one host have no cluster id.
decltype(Wiring::fabric) read_fabric(void* gpu) {
  constexpr unsigned char kCompleted = 3;
  FabricInfo info;
  if (!call_nvml("nvmlDeviceGetGpuFabricInfoV", gpu, &info) || info.state != kCompleted || info.status != 0)
    return {};
  const auto [low, high] = std::bit_cast<std::array<std::int64_t, 2>>(info.cluster);
  if (low == 0 && high == 0) return {};
  return {low, high, info.clique};
}

Wiring read_wiring(const std::string& bus_id, bool has_neighbours) {
  Wiring wiring;
  auto& links = wiring.addresses;
  void* gpu = nullptr;
  PciInfo pci{};
  if (!call_nvml("nvmlInit_v2") || !call_nvml("nvmlDeviceGetHandleByPciBusId_v2", bus_id.c_str(), &gpu) ||
      !call_nvml("nvmlDeviceGetPciInfo_v3", gpu, &pci)) {
    if (has_neighbours && !Variables().has("CGX_INTRA_COMPRESS")) {
      log_line("warning: NVML cannot tell whether GPU " + bus_id +
               " has NVLink, so it counts as having none. If it has, set CGX_INTRA_COMPRESS=0");
    }
    return wiring;
  }
  links[0] = pci.address();

  // NCCL does not use the links of a partitioned GPU, nor any once its peer-to-peer path is off.
  unsigned mig = 0;
  unsigned pending_mig = 0;
  call_nvml("nvmlDeviceGetMigMode", gpu, &mig, &pending_mig);
  const environments::NcclPaths paths = environments::nccl_paths({});
  if (mig != 0 || !paths.within_hosts) return wiring;
  if (paths.between_hosts) wiring.fabric = read_fabric(gpu);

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
  return wiring;
}

// Whether links lead from the first of these ranks to all the others, by way of each other or a switch.
bool are_joined(const std::vector<int>& ranks, std::span<const Wiring> wirings) {
  std::set<std::int64_t> addresses;
  for (const int rank : ranks) addresses.insert(wirings[rank].addresses[0]);
  if (ranks.size() < 2 || addresses.size() < ranks.size()) return false;  // or some share a GPU

  std::set<std::int64_t> reached = {*addresses.begin()};
  for (std::size_t round = 0; round < ranks.size(); ++round) {
    for (const int rank : ranks) {
      const auto& links = wirings[rank].addresses;
      if (std::ranges::none_of(links, [&](std::int64_t end) { return end != 0 && reached.contains(end); }))
        continue;
      std::ranges::copy_if(links, std::inserter(reached, reached.end()),
                           [&](std::int64_t end) { return end == kSwitch || addresses.contains(end); });
    }
  }
  return !addresses.contains(0) && std::ranges::includes(reached, addresses);
}

}  // namespace

NvLink find_nvlink(Group& group, c10::Device device) {
  const control::Membership& membership = group.membership();
  if (membership.size() == 1 || !is_gpu(device.type())) return NvLink::kNone;
  const c10::DeviceGuard guard(device);
  const Wiring own =
      read_wiring(driver_for(device.type()).pci_bus_id(device.index()), neighbours_in(membership).size() > 1);

  const at::Tensor ours =
      at::tensor(at::IntArrayRef(std::bit_cast<std::array<std::int64_t, sizeof own / 8>>(own)));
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
  const std::span wirings(static_cast<const Wiring*>(all.const_data_ptr()), membership.size());
  const auto shares_fabric = [&](const Wiring& each) { return each.fabric == own.fabric; };
  if (membership.hosts().size() > 1 && own.fabric != Wiring().fabric &&
      std::ranges::all_of(wirings, shares_fabric))
    return NvLink::kAll;
  const auto is_joined = [&](const std::vector<int>& ranks) { return are_joined(ranks, wirings); };
  return std::ranges::any_of(membership.hosts(), is_joined) ? NvLink::kWithinHosts : NvLink::kNone;
}

}  // namespace cgx::group
