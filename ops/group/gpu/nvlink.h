#pragma once

#include "ops/group/group.h"

namespace cgx::group {

// Whether NVLink joins all of the group's GPUs, or all those on some host that has several. It asks the
// driver's management library, NVML, and times nothing, so a rerun gets the same answer. All ranks must call
// it, and agree.
NvLink find_nvlink(Group& group, c10::Device device);

}  // namespace cgx::group
