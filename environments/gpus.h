#pragma once

#include <string>
#include <vector>

#include "base/variables.h"

namespace cgx::environments {

// Names each visible GPU so that two processes of a host use one name for one GPU, and only then. `uuids` has
// an entry per visible GPU, from the driver; where that is empty, as in a plan without GPUs, the variables
// decide.
std::vector<std::string> name_gpus(const Variables& variables, const std::vector<std::string>& uuids,
                                   int rank);

// Allows for CUDA_VISIBLE_DEVICES, which may abbreviate a UUID.
bool same_gpu(const std::string& one, const std::string& other);

}  // namespace cgx::environments
