#include "ops/group/gpu/kernel.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace cgx::group {
namespace {

Kernel emulated_kernel = nullptr;

}  // namespace

bool is_gpu(c10::DeviceType type) {
  return type == c10::kCUDA || (type == c10::kPrivateUse1 && emulated_kernel != nullptr);
}

bool host_has_gpus() {
  return emulated_kernel != nullptr || (c10::impl::hasDeviceGuardImpl(c10::kCUDA) &&
                                        c10::impl::getDeviceGuardImpl(c10::kCUDA)->deviceCount() > 0);
}

Kernel kernel_for(c10::DeviceType type) {
  if (type != c10::kCUDA) return emulated_kernel;
  return reinterpret_cast<Kernel>(codec::cuda::companion_symbol("cgx_cuda_combine"));
}

void emulate_gpu(Kernel kernel) {
  emulated_kernel = kernel;
}

}  // namespace cgx::group
