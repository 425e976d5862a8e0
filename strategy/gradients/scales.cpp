#include "strategy/gradients/scales.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <numeric>

#include "ops/group/scales.h"

namespace cgx::strategy {
namespace {

// A last dimension of this size makes the columns by itself, as it may be the width of a table whose rows
// have several indices. Their scales then cost a quarter of a bit a value at most.
constexpr std::int64_t kWideEnough = 32;

// Outermost first. A bucket lays a gradient out as its parameter is, unless that has gaps.
std::vector<std::int64_t> sizes_in_memory(const at::Tensor& parameter) {
  std::vector<std::int64_t> order(parameter.dim());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](std::int64_t dimension) { return parameter.size(dimension) == 1; });
  if (parameter.is_non_overlapping_and_dense()) {
    std::ranges::sort(order, std::greater(),
                      [&](std::int64_t dimension) { return parameter.stride(dimension); });
  }
  return c10::fmap(order, [&](std::int64_t dimension) { return parameter.size(dimension); });
}

}  // namespace

codec::Scales matrix_shape_of(const at::Tensor& parameter) {
  const std::int64_t numel = parameter.numel();
  if (parameter.dim() < 2 || numel == 0) return {};
  const std::vector<std::int64_t> sizes = sizes_in_memory(parameter);
  // The cut that needs the fewest scales.
  std::int64_t best = 1;
  std::int64_t rows = 1;
  for (const std::int64_t size : sizes) {
    rows *= size;
    if (rows + numel / rows < best + numel / best) best = rows;
  }
  if (!sizes.empty() && sizes.back() >= kWideEnough) best = numel / sizes.back();
  return {nullptr, best, numel / best};
}

Finish share_scales(std::span<const Gradient> gradients, const SideReduce& side_reduce) {
  std::int64_t count = 0;
  for (const Gradient& gradient : gradients) count += gradient.packing->scales.size();
  if (count == 0) return {};

  const at::Tensor& bucket = *gradients[0].bucket;
  const at::Tensor codes = at::empty({count}, bucket.options().dtype(at::kByte));
  auto* next = codes.mutable_data_ptr<std::uint8_t>();
  std::vector<codec::Matrix> matrices;
  for (const Gradient& gradient : gradients) {
    codec::Scales& scales = gradient.packing->scales;
    if (scales.size() == 0) continue;
    scales.codes = std::exchange(next, next + scales.size());
    matrices.push_back(
        {static_cast<std::byte*>(bucket.mutable_data_ptr()) + gradient.offset * bucket.element_size(),
         scales});
  }
  group::measure_scales(matrices, bucket);
  // This keeps the codes for as long as the all-reduce reads them, and fails the bucket if the exchange did.
  return [codes, agreed = side_reduce(codes, c10d::ReduceOp::MAX)] { agreed->wait(); };
}

}  // namespace cgx::strategy
