#include "strategy/replicas/outer_optimizer.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "strategy/arithmetic.h"

namespace cgx::strategy {
namespace {

constexpr std::int64_t kFragments = 8;
// In a shorter round, a fragment would have too little time to travel.
constexpr std::int64_t kShortestSpreadRound = 16;
constexpr std::int64_t kLargestBucket = 25 << 20;

// Changes are far noisier than this rounding. It makes room for a travelling fragment within two copies.
at::ScalarType dtype_of_momentum(const at::Tensor& parameter) {
  return parameter.scalar_type() == at::kFloat ? at::kBFloat16 : parameter.scalar_type();
}

}  // namespace

OuterOptimizer::OuterOptimizer(c10::intrusive_ptr<Replica> replica, std::shared_ptr<group::Group> host,
                               const Arguments& arguments, std::int64_t steps)
    : replica_(std::move(replica)),
      host_(std::move(host)),
      round_(std::get<0>(arguments)),
      warmup_(std::get<1>(arguments)),
      rate_(std::get<2>(arguments)),
      momentum_(std::get<3>(arguments)),
      is_on_cpu_(std::get<4>(arguments)),
      steps_(steps),
      last_contact_(steps) {
  replica_->keep_gradients_within(nullptr);
  if (steps_ >= warmup_) go_apart();
}

void OuterOptimizer::go_apart() {
  const LastingArithmetic plain;
  std::vector<const Layer*> layers;
  for (const Layer& layer : replica_->layers()) layers.push_back(&layer);
  std::ranges::stable_sort(layers, std::greater(), [](const Layer* each) { return each->packing.numel; });
  fragments_.resize(round_ < kShortestSpreadRound ? 1 : kFragments);
  std::vector<std::int64_t> sizes(fragments_.size());
  for (const Layer* layer : layers) {
    const at::Tensor& parameter = layer->parameter;
    const auto bytes = static_cast<std::int64_t>(parameter.nbytes());
    const auto smallest = std::ranges::min_element(sizes);
    *smallest += bytes;
    std::vector<Bucket>& buckets = fragments_[smallest - sizes.begin()];
    auto bucket = std::ranges::find_if(buckets, [&](const Bucket& each) {
      return each.bytes + bytes <= kLargestBucket && each.weights[0].parameter.dtype() == parameter.dtype();
    });
    if (bucket == buckets.end()) bucket = buckets.emplace(bucket);
    bucket->bytes += bytes;
    const at::Tensor anchor = parameter.detach().to(is_on_cpu_ ? at::kCPU : parameter.device(),
                                                    parameter.scalar_type(), false, true);
    bucket->weights.push_back(
        {layer->name, parameter, anchor, at::zeros_like(anchor, dtype_of_momentum(anchor))});
  }
  replica_->keep_gradients_within(host_);
  last_contact_ = steps_;
}

bool OuterOptimizer::end_step() {
  ++steps_;
  if (!is_apart()) {
    if (steps_ >= warmup_) go_apart();
    return true;
  }
  replica_->have_hosts_differ(true);
  const auto turns_by = [&](std::int64_t step) { return (step - warmup_) * std::ssize(fragments_) / round_; };
  if (turns_by(steps_) == turns_by(steps_ - 1)) return false;

  const LastingArithmetic plain;
  const bool is_spread = fragments_.size() > 1;
  std::vector<Bucket>& fragment = fragments_[turns_by(steps_) % std::ssize(fragments_)];
  if (is_spread) {
    receive_and_apply();
  } else {
    for (Bucket& bucket : fragment) {
      send(bucket);
      receive_and_apply();
    }
  }
  replica_->end_steps_apart(steps_ - std::exchange(last_contact_, steps_));
  for (Bucket& bucket : is_spread ? std::span(fragment) : std::span<Bucket>()) send(bucket);
  return true;
}

bool OuterOptimizer::average() {
  if (!replica_->have_hosts_differ(false)) return false;
  const LastingArithmetic plain;
  receive_and_apply();
  for (std::vector<Bucket>& fragment : fragments_) {
    for (Bucket& bucket : fragment) {
      send(bucket);
      for (Weights* each : receive())
        each->parameter.copy_(each->anchor).add_(std::exchange(each->change, {}));
    }
  }
  return true;
}

void OuterOptimizer::send(Bucket& bucket) {
  const at::Tensor& first = bucket.weights[0].parameter;
  const at::Tensor values = at::empty({bucket.bytes / first.element_size()}, first.options());
  std::vector<at::Tensor> parameters;
  std::int64_t offset = 0;
  for (Weights& each : bucket.weights) {
    const at::Tensor& parameter = each.parameter;
    // As in DDP's buckets, values lie in the order that the parameter's do.
    each.change = parameter.is_non_overlapping_and_dense()
                      ? values.as_strided(parameter.sizes(), parameter.strides(), offset)
                      : values.narrow(0, offset, parameter.numel()).view(parameter.sizes());
    each.change.copy_(each.anchor).neg_().add_(parameter);
    offset += parameter.numel();
    parameters.push_back(parameter);
  }
  const at::Tensor flat = values.is_complex() ? at::view_as_real(values).flatten() : values;
  travelling_.emplace_back(&bucket,
                           replica_->reduce_changes(flat, parameters, steps_, (steps_ - warmup_) / round_));
}

std::vector<OuterOptimizer::Weights*> OuterOptimizer::receive() {
  const group::ObservedWait observed;
  std::vector<Weights*> arrived;
  for (const auto& [bucket, work] : std::exchange(travelling_, {})) {
    work->getFuture()->waitAndThrow();
    for (Weights& each : bucket->weights) arrived.push_back(&each);
  }
  replica_->release_buckets();
  return arrived;
}

void OuterOptimizer::receive_and_apply() {
  for (Weights* const weights : receive()) {
    Weights& each = *weights;
    const at::Tensor change = std::exchange(each.change, {});
    if (fragments_.size() > 1) change.mul_(kFragments / (kFragments - 1.0));
    const at::Tensor momentum = each.momentum.to(change.options(), false, true).mul_(momentum_).add_(change);
    each.momentum.copy_(momentum);
    // A product and a sum in one call are fused on some processors, and the anchors must keep the same bits.
    change.add_(momentum.mul_(momentum_)).mul_(rate_);
    each.anchor.add_(change.to(each.anchor.device()));
    each.parameter.copy_(each.anchor);
  }
}

std::tuple<OuterOptimizer::State, OuterOptimizer::State> OuterOptimizer::state() const {
  State anchors;
  State momenta;
  for (const std::vector<Bucket>& fragment : fragments_) {
    for (const Bucket& bucket : fragment) {
      for (const Weights& each : bucket.weights) {
        anchors.insert(each.name, each.anchor);
        momenta.insert(each.name, each.momentum);
      }
    }
  }
  return {anchors, momenta};
}

void OuterOptimizer::resume(const State& anchors, const State& momenta) {
  const LastingArithmetic plain;
  for (std::vector<Bucket>& fragment : fragments_) {
    for (Bucket& bucket : fragment) {
      for (Weights& each : bucket.weights) {
        // One that was frozen then, or has another shape now, starts from where it is.
        if (!anchors.contains(each.name) || anchors.at(each.name).sizes() != each.anchor.sizes()) continue;
        each.anchor.copy_(anchors.at(each.name));
        each.momentum.copy_(momenta.at(each.name));
      }
    }
  }
}

}  // namespace cgx::strategy
