#pragma once

#include <string>

#include "ops/c10d/bindings.h"

namespace cgx::strategy {

// Finds the slowest link between a job's hosts, for `doctor --bandwidth`. This is a collective.
std::string describe_slowest_link(const adapter::ProcessGroupPtr& process_group);

}  // namespace cgx::strategy
