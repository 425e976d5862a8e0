#include "strategy/gradients/error_probe.h"

#include <ATen/ATen.h>

#include "strategy/tensors/sketch.h"

namespace cgx::strategy {
namespace {

// A row for each gradient, laid out as ProbeReading::Digest.
at::Tensor digests_of(const std::vector<at::Tensor>& gradients, std::int64_t round) {
  const at::Device device = gradients[0].device();
  return at::cat({sketches_of(gradients, device), samples_of(gradients, round, device)}, 1);
}

// Its values must lie in the order that the gradient's do in the bucket.
bool lines_up_with(const at::Tensor& moment, const at::Tensor& parameter) {
  if (!moment.defined() || !moment.is_floating_point() || moment.layout() != at::kStrided ||
      moment.device() != parameter.device() || moment.sizes() != parameter.sizes() ||
      moment.key_set().has(c10::DispatchKey::Python)) {
    return false;
  }
  return parameter.is_contiguous()
             ? moment.is_contiguous()
             : moment.is_non_overlapping_and_dense() && moment.strides() == parameter.strides();
}

}  // namespace

Finish probe_errors(std::span<const Gradient> gradients, std::int64_t round, const SideReduce& side_reduce,
                    std::shared_ptr<Statistics> statistics) {
  if (gradients.empty()) return {};
  std::vector<at::Tensor> values;
  std::vector<at::Tensor> second_moments;
  std::vector<std::size_t> entries;
  for (const Gradient& gradient : gradients) {
    const at::Tensor moment = std::exchange(gradient.layer->second_moment, {});
    second_moments.push_back(lines_up_with(moment, gradient.layer->parameter) ? moment : at::Tensor());
    values.push_back(gradient.values());
    entries.push_back(gradient.layer->entry);
  }
  const at::Tensor moments = samples_of(second_moments, round, values[0].device());
  const at::Tensor exact = digests_of(values, round);
  return [=, statistics = std::move(statistics), averaged = side_reduce(exact, c10d::ReduceOp::AVG)] {
    averaged->wait();
    statistics->add_readings(entries, HostCopy(at::cat({exact, digests_of(values, round), moments}, 1)));
  };
}

}  // namespace cgx::strategy
