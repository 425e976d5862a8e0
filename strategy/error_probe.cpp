#include "strategy/error_probe.h"

#include <ATen/ATen.h>

#include "ops/codec/combine.h"

namespace cgx::strategy {
namespace {

// A prime, so that the folds do not line up with a matrix's rows.
constexpr std::int64_t kSketchSize = 509;

void sum_with_signs(const at::Tensor& folds, const at::Tensor& signs, at::Tensor sum) {
  if (folds.is_cpu()) {
    sum.addmv_(folds.to(at::kFloat).t(), signs);
    return;
  }
  // On a GPU, a product of matrices would take a float32 copy, and cuBLAS keeps a workspace for each stream.
  // Flipping signs and flipping them back is exact, and CUDA's operators widen values as they read them.
  folds.mul_(signs.unsqueeze(1));
  at::sum_out(sum, folds, 0, /*keepdim=*/false, at::kFloat);
  folds.mul_(signs.unsqueeze(1));
}

at::Tensor sketches_of(const std::vector<at::Tensor>& gradients, const at::Tensor& signs) {
  at::Tensor sketches = at::zeros({std::ssize(gradients), kSketchSize}, signs.options());
  for (std::int64_t i = 0; i < std::ssize(gradients); ++i) {
    const std::int64_t folds = gradients[i].numel() / kSketchSize;
    const at::Tensor whole = gradients[i].slice(0, 0, folds * kSketchSize);
    const at::Tensor rest = gradients[i].slice(0, folds * kSketchSize);
    if (folds > 0) sum_with_signs(whole.view({folds, kSketchSize}), signs.narrow(0, 0, folds), sketches[i]);
    sketches[i].narrow(0, 0, rest.numel()).add_(rest);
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
    const at::Tensor errors_and_norms = at::stack({sketches_of(values, signs).sub_(exact), exact}, 1);
    statistics->add_errors(entries, HostCopy(errors_and_norms.to(at::kDouble).square_().sum(2)));
  };
}

}  // namespace cgx::strategy
