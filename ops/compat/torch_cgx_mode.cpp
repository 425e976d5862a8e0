#include "ops/compat/torch_cgx_mode.h"

#include "ops/group/registry.h"

namespace cgx::group {

void add_torch_cgx_parameter(collective::Parameter parameter, const CompressionVariables& variables,
                             std::vector<collective::Parameter>& parameters) {
  if (parameter.numel < variables.minimal_size) parameter.settings = {};
  const bool skips = variables.skip_incomplete_block && !parameter.settings.exact();
  const std::int64_t tail = skips ? parameter.numel % parameter.settings.block_size : 0;
  parameter.numel -= tail;
  parameters.push_back(parameter);
  if (tail > 0) parameters.push_back({tail, {}, parameter.key});
}

std::optional<Compression> torch_cgx_compression(Group& group, const std::vector<at::Tensor>& tensors,
                                                 const c10d::AllreduceOptions& options) {
  if (tensors.size() != 1 || !Group::can_compress(tensors[0]) ||
      options.reduceOp.op_ != c10d::ReduceOp::SUM || registry::plain_calls_are_exact()) {
    return std::nullopt;
  }
  const CompressionVariables variables = CompressionVariables::read();
  const std::int64_t bits = variables.bits.value_or(codec::kExactBits);
  if (bits == codec::kExactBits || tensors[0].numel() < variables.minimal_size) return std::nullopt;
  Compression compression{.parameters = {}, .over_mpi = group.config().wants_mpi()};
  add_torch_cgx_parameter(
      {tensors[0].numel(), codec::parse_settings(bits, "minmax", variables.block_size), 0}, variables,
      compression.parameters);
  return compression;
}

}  // namespace cgx::group
