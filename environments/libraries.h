#pragma once

#include <string>

#include "base/variables.h"
#include "environments/layout.h"

namespace cgx::environments {

// What Gloo and NCCL must be told about a job, by variables. A setting of the user's or the site's is kept.
struct LibrarySettings {
  Variables::Map variables;
  std::string remarks;  // lines for the summary, each after a line end
};

// `interface` leads to the other processes, and is empty if that is not known.
LibrarySettings library_settings(const Variables& variables, const JobLayout& layout,
                                 const std::string& interface);

// Whether NCCL takes several MIG instances of one GPU in a job. `version` is as in {2, 28, 9}, and empty
// without NCCL.
bool nccl_takes_mig(const Variables& variables, const std::vector<std::int64_t>& version);

}  // namespace cgx::environments
