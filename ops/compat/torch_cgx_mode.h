#pragma once

// torch_cgx compresses plain all-reduces when a variable says so.

#include <optional>
#include <vector>

#include "ops/group/group.h"

namespace cgx::compat {

// Adds `parameter` as torch_cgx's variables would have it: exact if it is small, and perhaps with its last,
// incomplete block as an exact parameter of its own.
void add_parameter(collective::Parameter parameter, const group::CompressionVariables& variables,
                   std::vector<collective::Parameter>& parameters);

// Nothing if this all-reduce is to be exact.
std::optional<group::Compression> compression_for(const group::Tensors& tensors,
                                                  const c10d::AllreduceOptions& options);

}  // namespace cgx::compat
