#include "strategy/preconditioner.h"

#include <ATen/ATen.h>

#include <bit>

#include "ops/group/gpu/kernel.h"
#include "ops/group/group.h"
#include "strategy/host_loops.h"

namespace cgx::strategy {
namespace {

constexpr std::int64_t kRoundsBetweenChecksums = 128;

struct ScaledGradient {
  at::Tensor values;
  at::Tensor moments;
  int block_size;

  void scale(bool divides) const {
    const codec::Scaling job = {static_cast<std::byte*>(values.mutable_data_ptr()),
                                group::Group::dtype_of(values),
                                static_cast<const std::byte*>(moments.const_data_ptr()),
                                group::Group::dtype_of(moments),
                                values.numel(),
                                block_size,
                                divides};
    if (values.is_cpu()) return scale_by_moments(job);
    const c10::DeviceGuard guard(values.device());
    group::driver_for(values.device().type()).scale(job);
  }
};

// Its values must lie in the order that the gradient's do in the bucket.
bool lines_up_with(const at::Tensor& moment, const at::Tensor& parameter) {
  if (!group::Group::can_compress(moment) || moment.device() != parameter.device() ||
      moment.sizes() != parameter.sizes() || moment.key_set().has(c10::DispatchKey::Python)) {
    return false;
  }
  return parameter.is_contiguous()
             ? moment.is_contiguous()
             : moment.is_non_overlapping_and_dense() && moment.strides() == parameter.strides();
}

bool gains_from_preconditioning(const Layer& layer) {
  const codec::Settings& settings = layer.packing.settings;
  // float16 has too little range to be scaled in place.
  return settings.bits <= traits_of(settings.codec).most_preconditioned_bits &&
         layer.parameter.scalar_type() != at::kHalf;
}

}  // namespace

Finish precondition(std::span<const Gradient> gradients) {
  std::vector<ScaledGradient> scaled;
  for (const Gradient& gradient : gradients) {
    const Layer& layer = *gradient.layer;
    if (!layer.second_moment.defined()) continue;
    scaled.push_back({gradient.values(), layer.second_moment, layer.packing.settings.block_size});
    scaled.back().scale(/*divides=*/true);
  }
  if (scaled.empty()) return {};
  return [scaled = std::move(scaled)] {
    for (const ScaledGradient& gradient : scaled) gradient.scale(/*divides=*/false);
  };
}

SecondMoments::SecondMoments(std::span<Layer> layers) {
  for (Layer& layer : layers) {
    if (gains_from_preconditioning(layer)) layers_.push_back(&layer);
  }
  expected_.resize(layers_.size());
}

std::vector<at::Tensor> SecondMoments::parameters() const {
  return c10::fmap(layers_, [](const Layer* layer) { return layer->parameter; });
}

void SecondMoments::assign(const std::vector<std::optional<at::Tensor>>& moments) {
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    const std::optional<at::Tensor>& moment = moments.at(i);
    expected_[i] = moment.has_value();
    const bool usable = moment && lines_up_with(*moment, layers_[i]->parameter);
    layers_[i]->second_moment = usable ? moment->detach().as_strided({moment->numel()}, {1}) : at::Tensor();
  }
}

void SecondMoments::verify(std::int64_t round, const SideReduce& side_reduce) {
  read_verdict();
  const bool due =
      round % kRoundsBetweenChecksums == 0 ||
      (round < kRoundsBetweenChecksums && std::has_single_bit(static_cast<std::uint64_t>(round)));
  if (!due || !are_wanted()) return;
  const at::Tensor sums = checksums();
  const at::Tensor extremes = at::stack({sums, -sums});
  side_reduce(extremes, c10d::ReduceOp::MAX)->wait();
  extremes_.emplace(extremes);
  // Moments that are loaded show in round 0, and new ones in round 1. After that a GPU is not waited for.
  if (round <= 1 || extremes.is_cpu()) read_verdict();
}

at::Tensor SecondMoments::checksums() const {
  const at::TensorOptions options = layers_[0]->parameter.options().dtype(at::kLong);
  std::vector<at::Tensor> sums;
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    const at::Tensor& moment = layers_[i]->second_moment;
    if (moment.defined()) {
      const at::ScalarType word = moment.element_size() == 2 ? at::kShort : at::kInt;
      sums.push_back(moment.view(word).sum(word).to(options));
    } else {
      sums.push_back(at::full({}, std::int64_t{expected_[i] ? 1 : 2} << 32, options));
    }
  }
  return at::stack(sums);
}

void SecondMoments::read_verdict() {
  if (!extremes_) return;
  const at::Tensor extremes = extremes_->wait();
  extremes_.reset();
  const auto largest = extremes.accessor<std::int64_t, 2>();
  for (std::int64_t i = 0; i < std::ssize(layers_); ++i) {
    if (largest[0][i] == -largest[1][i]) continue;
    const std::string name = layers_[i]->name;
    for (Layer* layer : layers_) layer->second_moment.reset();
    layers_.clear();
    TORCH_WARN(
        "cgx: the optimizer's state for '", name,
        "' differs between ranks, so gradients are no longer preconditioned. Unless the state is sharded "
        "on purpose, the replicas are drifting apart: check that every rank loads and steps its optimizer");
    return;
  }
}

}  // namespace cgx::strategy
