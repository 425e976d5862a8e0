#include "strategy/gradients/error_probe.h"

#include <ATen/ATen.h>

#include "ops/codec/combine.h"
#include "strategy/gradients/error_estimate.h"

namespace cgx::strategy {
namespace {

constexpr std::int64_t kSketchSize = ProbeReading::kSketchSize;
constexpr std::int64_t kSamples = ProbeReading::kSamples;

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

void sketch(const at::Tensor& values, const at::Tensor& signs, const at::Tensor& into) {
  const std::int64_t folds = values.numel() / kSketchSize;
  const at::Tensor whole = values.slice(0, 0, folds * kSketchSize);
  const at::Tensor rest = values.slice(0, folds * kSketchSize);
  if (folds > 0) sum_with_signs(whole.view({folds, kSketchSize}), signs.narrow(0, 0, folds), into);
  into.narrow(0, 0, rest.numel()).add_(rest);
}

at::Tensor samples_of(const at::Tensor& values, const at::Tensor& places) {
  return values.index_select(0, places.remainder(values.numel()));
}

// A row for each gradient, laid out as ProbeReading::Digest.
at::Tensor digests_of(const std::vector<at::Tensor>& gradients, const at::Tensor& signs,
                      const at::Tensor& places) {
  at::Tensor digests = at::zeros({std::ssize(gradients), kSketchSize + kSamples}, signs.options());
  for (std::int64_t i = 0; i < std::ssize(gradients); ++i) {
    sketch(gradients[i], signs, digests[i].slice(0, 0, kSketchSize));
    digests[i].slice(0, kSketchSize).copy_(samples_of(gradients[i], places));
  }
  return digests;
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

ErrorProbe::ErrorProbe(std::int64_t numel, const at::Device& device) {
  const at::Tensor signs = at::empty({numel / kSketchSize}, at::TensorOptions(at::kCPU).dtype(at::kFloat));
  auto* const sign = signs.data_ptr<float>();
  for (std::int64_t i = 0; i < signs.numel(); ++i) sign[i] = codec::mix(0, i) % 2 == 0 ? 1 : -1;
  const at::Tensor places = at::empty({kSamples}, at::TensorOptions(at::kCPU).dtype(at::kLong));
  auto* const place = places.data_ptr<std::int64_t>();
  for (std::int64_t i = 0; i < kSamples; ++i) place[i] = static_cast<std::int64_t>(codec::mix(1, i) >> 2);
  signs_ = signs.to(device);
  places_ = places.to(device);
}

Finish ErrorProbe::start(std::span<const Gradient> gradients, std::int64_t round,
                         const SideReduce& side_reduce, std::shared_ptr<Statistics> statistics) const {
  if (gradients.empty()) return {};
  const at::Device device = gradients[0].bucket->device();
  const at::Tensor signs = signs_.to(device);
  const at::Tensor places = places_.to(device) + round;
  const at::Tensor moments = at::zeros({std::ssize(gradients), kSamples}, signs.options());
  std::vector<at::Tensor> values;
  std::vector<std::size_t> entries;
  for (const Gradient& gradient : gradients) {
    const at::Tensor moment = std::exchange(gradient.layer->second_moment, {});
    if (lines_up_with(moment, gradient.layer->parameter)) {
      moments[std::ssize(values)].copy_(samples_of(moment.as_strided({moment.numel()}, {1}), places));
    }
    values.push_back(gradient.values());
    entries.push_back(gradient.layer->entry);
  }
  const at::Tensor exact = digests_of(values, signs, places);
  return [=, statistics = std::move(statistics), averaged = side_reduce(exact, c10d::ReduceOp::AVG)] {
    averaged->wait();
    statistics->add_readings(entries,
                             HostCopy(at::cat({exact, digests_of(values, signs, places), moments}, 1)));
  };
}

}  // namespace cgx::strategy
