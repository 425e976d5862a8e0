#pragma once

// torch_cgx compresses plain all-reduces when a variable says so.

#include <optional>
#include <vector>

#include "ops/group/group.h"

namespace cgx::group {

// Adds `parameter` as torch_cgx's variables would have it: exact if it is small, and perhaps with its last,
// incomplete block as an exact parameter of its own.
void add_torch_cgx_parameter(collective::Parameter parameter, const CompressionVariables& variables,
                             std::vector<collective::Parameter>& parameters);

// Nothing if this all-reduce is to be exact.
std::optional<Compression> torch_cgx_compression(Group& group, const std::vector<at::Tensor>& tensors,
                                                 const c10d::AllreduceOptions& options);

}  // namespace cgx::group
