#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <memory>

#include "ops/group/group.h"

namespace cgx::adapter {

using ProcessGroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;

// Throws, with the fix, if `process_group` does not have the cgx backend.
std::shared_ptr<group::Group> group_of(const c10d::ProcessGroup& process_group);

}  // namespace cgx::adapter
