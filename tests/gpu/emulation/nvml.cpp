// Stands in for NVML, with one GPU whose bus and links a test sets.

#include <torch/library.h>

#include <cstring>
#include <vector>

namespace emulated {
namespace {

constexpr int kSuccess = 0;
constexpr int kInvalidArgument = 2;
constexpr int kVersionMismatch = 25;

struct Gpu {
  std::int64_t bus = 0;
  std::vector<std::int64_t> far_ends;  // the bus of each link's GPU, or -1 for a switch
  bool is_partitioned = false;
  std::int64_t cluster = 0;
  std::int64_t clique = 0;
} nvml_gpu;

// In nvmlPciInfo_t, 16 characters and the domain come before the bus.
int write_bus(std::int64_t bus, void* info) {
  std::memset(info, 0, 68);
  static_cast<unsigned*>(info)[5] = bus;
  return kSuccess;
}

}  // namespace

extern "C" {

int nvmlInit_v2() {
  return kSuccess;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* /*bus_id*/, void** handle) {
  *handle = &nvml_gpu;
  return kSuccess;
}

int nvmlDeviceGetPciInfo_v3(void* handle, void* info) {
  return write_bus(static_cast<Gpu*>(handle)->bus, info);
}

int nvmlDeviceGetMigMode(void* handle, unsigned* current, unsigned* pending) {
  *current = *pending = static_cast<Gpu*>(handle)->is_partitioned ? 1 : 0;
  return kSuccess;
}

// nvmlGpuFabricInfo_v2_t has nine words: its size and version, four of the cluster's id, a status, the
// clique, the state and the health.
int nvmlDeviceGetGpuFabricInfoV(void* handle, unsigned* info) {
  constexpr unsigned kCompleted = 3;
  if (info[0] != (36 | 2 << 24)) return kVersionMismatch;
  std::memset(info + 1, 0, 32);
  info[4] = static_cast<Gpu*>(handle)->cluster;
  info[6] = static_cast<Gpu*>(handle)->clique;
  info[7] = kCompleted;
  return kSuccess;
}

int nvmlDeviceGetNvLinkState(void* handle, unsigned link, unsigned* is_active) {
  if (link >= static_cast<Gpu*>(handle)->far_ends.size()) return kInvalidArgument;
  *is_active = 1;
  return kSuccess;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(void* handle, unsigned link, unsigned* type) {
  *type = static_cast<Gpu*>(handle)->far_ends.at(link) < 0 ? 2 : 0;
  return kSuccess;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(void* handle, unsigned link, void* info) {
  return write_bus(static_cast<Gpu*>(handle)->far_ends.at(link), info);
}

}  // extern "C"

TORCH_LIBRARY_FRAGMENT(emulated, library) {
  library.def("set_gpu", [](std::int64_t bus, std::vector<std::int64_t> far_ends, bool is_partitioned) {
    nvml_gpu = {bus, std::move(far_ends), is_partitioned};
  });
  library.def("set_fabric", [](std::int64_t cluster, std::int64_t clique) {
    nvml_gpu.cluster = cluster;
    nvml_gpu.clique = clique;
  });
}

}  // namespace emulated
