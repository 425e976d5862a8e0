#include "strategy/error_probe.h"

#include <ATen/ATen.h>

#include "ops/codec/combine.h"

namespace cgx::strategy {
namespace {

// A prime, so that the folds do not line up with a matrix's rows.
constexpr std::int64_t kSketchSize = 509;

at::Tensor sketches_of(const std::vector<at::Tensor>& gradients, const at::Tensor& signs) {
  at::Tensor sketches = at::zeros({std::ssize(gradients), kSketchSize}, signs.options());
  for (std::int64_t i = 0; i < std::ssize(gradients); ++i) {
    const at::Tensor values = gradients[i].to(at::kFloat);
    const std::int64_t folds = values.numel() / kSketchSize;
    const std::int64_t rest = values.numel() % kSketchSize;
    const at::Tensor sketch = sketches[i];
    sketch.narrow(0, 0, rest).copy_(values.narrow(0, folds * kSketchSize, rest));
    if (folds == 0) continue;
    sketch.addmv_(values.narrow(0, 0, folds * kSketchSize).view({folds, kSketchSize}).t(),
                  signs.narrow(0, 0, folds));
  }
  return sketches;
}

}  // namespace

at::Tensor sketch_signs(std::int64_t numel) {
  at::Tensor signs = at::empty({numel / kSketchSize}, at::TensorOptions(at::kCPU).dtype(at::kFloat));
  auto* sign = signs.data_ptr<float>();
  for (std::int64_t i = 0; i < signs.numel(); ++i) sign[i] = codec::mix(0, i) % 2 == 0 ? 1 : -1;
  return signs;
}

Finish probe_errors(std::span<const Gradient> gradients, const at::Tensor& signs,
                    const SideReduce& side_reduce, std::shared_ptr<Statistics> statistics) {
  if (gradients.empty()) return {};
  std::vector<at::Tensor> values;
  std::vector<std::size_t> entries;
  for (const Gradient& gradient : gradients) {
    values.push_back(gradient.values());
    entries.push_back(gradient.layer->entry);
  }
  const at::Tensor exact = sketches_of(values, signs);
  return [=, statistics = std::move(statistics), averaged = side_reduce(exact, c10d::ReduceOp::AVG)] {
    averaged->wait();
    const at::Tensor errors_and_norms = at::stack({sketches_of(values, signs) - exact, exact}, 1);
    statistics->add_errors(entries, HostCopy(errors_and_norms.to(at::kDouble).square().sum(2)));
  };
}

}  // namespace cgx::strategy
