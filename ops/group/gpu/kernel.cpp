#include "ops/group/gpu/kernel.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <optional>

namespace cgx::group {
namespace {

std::optional<codec::cuda::Driver> emulated_driver;

}  // namespace

bool is_gpu(c10::DeviceType type) {
  return type == c10::kCUDA || (type == c10::kPrivateUse1 && emulated_driver.has_value());
}

bool host_has_gpus() {
  return emulated_driver.has_value() || (c10::impl::hasDeviceGuardImpl(c10::kCUDA) &&
                                         c10::impl::getDeviceGuardImpl(c10::kCUDA)->deviceCount() > 0);
}

const codec::cuda::Driver& driver_for(c10::DeviceType type) {
  return type != c10::kCUDA && emulated_driver ? *emulated_driver : codec::cuda::load_driver();
}

void emulate_gpu(const codec::cuda::Driver& driver) {
  emulated_driver = driver;
}

}  // namespace cgx::group
