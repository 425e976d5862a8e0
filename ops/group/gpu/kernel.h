#pragma once

// The only code of this directory that knows CUDA by name. The rest reaches streams, events and memory
// through torch's device interface, so it needs no toolkit to compile, and the tests run it on an emulated
// device.

#include <c10/core/DeviceType.h>

#include "ops/codec/cuda/driver.h"

namespace cgx::group {

bool is_gpu(c10::DeviceType type);
bool host_has_gpus();

// For a type that `is_gpu`. Throws, with the way to rebuild, if the kernels were left out.
const codec::cuda::Driver& driver_for(c10::DeviceType type);

// For the tests, before any group is made: treats torch's PrivateUse1 device as a GPU.
void emulate_gpu(const codec::cuda::Driver& driver);

}  // namespace cgx::group
