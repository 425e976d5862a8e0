#pragma once

// What a run does when it fails: it explains a mismatch in Lightning's terms, and sets the job's exit code.

#include <string>
#include <vector>

#include "ops/c10d/bindings.h"

namespace cgx::strategy {

// All ranks should call this. Returns lines to add to the error.
std::string explain_mismatch(const adapter::ProcessGroupPtr& process_group, std::vector<std::string> place,
                             bool has_left_out_step);

// Python has chosen its exit code before its exit handlers run. This changes it once Python has shut down.
void fail_at_exit();

}  // namespace cgx::strategy
