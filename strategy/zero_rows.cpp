#include "strategy/zero_rows.h"

#include <ATen/ATen.h>

#include "strategy/host_loops.h"

namespace cgx::strategy {
namespace {

struct Table {
  at::Tensor rows;
  at::Tensor used{};

  // Neither of torch's operators copies the rows on a GPU.
  void flag() const {
    if (!has_host_loops(rows) || !rows.is_contiguous()) {
      used.copy_(rows.any(1));
    } else {
      flag_used_rows(rows.data_ptr<float>(), rows.size(0), rows.size(1), used.data_ptr<std::uint8_t>());
    }
  }

  void clear() const {
    if (!has_host_loops(rows) || !rows.is_contiguous()) {
      rows.masked_fill_(used.logical_not().unsqueeze(1), 0);
    } else {
      clear_unused_rows(rows.data_ptr<float>(), rows.size(0), rows.size(1), used.data_ptr<std::uint8_t>());
    }
  }
};

}  // namespace

std::int64_t protected_row_width(const at::Tensor& table, const codec::Settings& settings) {
  if (settings.exact() || table.dim() < 2 || table.numel() == 0) return 0;
  const std::int64_t width = table.size(-1);
  return width % settings.block_size == 0 && table.is_contiguous() ? 0 : width;
}

Finish keep_zero_rows(std::span<const Gradient> gradients, const SideReduce& side_reduce) {
  std::vector<Table> tables;
  std::int64_t row_count = 0;
  for (const Gradient& gradient : gradients) {
    const Layer& layer = *gradient.layer;
    if (layer.row_width == 0) continue;
    // A bucket lays a gradient out as its parameter is, which for a matrix may be transposed.
    const bool transposed = layer.parameter.dim() == 2 && !layer.parameter.is_contiguous() &&
                            layer.parameter.is_non_overlapping_and_dense();
    const at::Tensor values = gradient.values();
    tables.push_back(
        {transposed ? values.view({layer.row_width, -1}).t() : values.view({-1, layer.row_width})});
    row_count += tables.back().rows.size(0);
  }
  if (tables.empty()) return {};

  const at::Tensor flags = at::empty({row_count}, tables[0].rows.options().dtype(at::kByte));
  std::int64_t first_row = 0;
  for (Table& table : tables) {
    table.used = flags.narrow(0, first_row, table.rows.size(0));
    table.flag();
    first_row += table.rows.size(0);
  }
  return [tables = std::move(tables), agreed = side_reduce(flags, c10d::ReduceOp::MAX)] {
    agreed->wait();
    for (const Table& table : tables) table.clear();
  };
}

}  // namespace cgx::strategy
