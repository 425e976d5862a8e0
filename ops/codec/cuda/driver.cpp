#include "ops/codec/cuda/driver.h"

#include <c10/cuda/CUDAStream.h>

#include <array>

#include "ops/codec/cuda/launch.h"

namespace cgx::codec::cuda {
namespace {

template <auto Launch, typename... Arguments>
void on_current_stream(Arguments... arguments) {
  Launch(arguments..., c10::cuda::getCurrentCUDAStream());
}

bool is_capturing() {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(c10::cuda::getCurrentCUDAStream(), &status), "ask about graph capture");
  return status != cudaStreamCaptureStatusNone;
}

void relax_capture_mode() {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode), "set its thread's mode of graph capture");
}

std::string pci_bus_id(int device) {
  std::array<char, 32> id{};
  check(cudaDeviceGetPCIBusId(id.data(), id.size(), device), "read a GPU's PCI address");
  return id.data();
}

}  // namespace

extern "C" const Driver cgx_cuda_driver = {
    .combine = on_current_stream<combine>,
    .scale = on_current_stream<scale>,
    .is_capturing = is_capturing,
    .relax_capture_mode = relax_capture_mode,
    .pci_bus_id = pci_bus_id,
};

}  // namespace cgx::codec::cuda
