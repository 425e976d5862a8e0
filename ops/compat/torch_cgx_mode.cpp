#include "ops/compat/torch_cgx_mode.h"

#include "ops/group/registry.h"

namespace cgx::compat {

void add_parameter(collective::Parameter parameter, const group::CompressionVariables& variables,
                   std::vector<collective::Parameter>& parameters) {
  if (parameter.numel < variables.minimal_size) parameter.settings = {};
  const bool skips = variables.skip_incomplete_block && !parameter.settings.exact();
  const std::int64_t tail = skips ? parameter.numel % parameter.settings.block_size : 0;
  parameter.numel -= tail;
  parameters.push_back(parameter);
  if (tail > 0) parameters.push_back({tail, {}, parameter.key});
}

std::optional<group::Compression> compression_for(const group::Tensors& tensors,
                                                  const c10d::AllreduceOptions& options) {
  if (tensors.size() != 1 || !group::Group::can_compress(tensors[0]) ||
      options.reduceOp.op_ != c10d::ReduceOp::SUM || group::registry::plain_calls_are_exact()) {
    return std::nullopt;
  }
  const auto variables = group::CompressionVariables::read();
  const std::int64_t bits = variables.bits.value_or(codec::kExactBits);
  if (bits == codec::kExactBits || tensors[0].numel() < variables.minimal_size) return std::nullopt;
  group::Compression compression;
  add_parameter({tensors[0].numel(), codec::parse_settings(bits, "minmax", variables.block_size), 0},
                variables, compression.parameters);
  return compression;
}

}  // namespace cgx::compat
