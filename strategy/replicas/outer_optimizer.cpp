#include "strategy/replicas/outer_optimizer.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

#include "strategy/tensors/arithmetic.h"

namespace cgx::strategy {
namespace {

constexpr std::int64_t kFragments = 8;
// In a shorter round, a fragment would have too little time to travel.
constexpr std::int64_t kShortestSpreadRound = 16;
constexpr std::int64_t kLargestBucket = 25 << 20;
constexpr std::int64_t kShortestLongRound = 24;

struct OuterSettings {
  double rate;
  double momentum;
};

// These were tuned on 2, 4 and 8 hosts; see docs/accuracy.md. The mean of more changes has less noise, and
// bears a longer step. But a rate that passes where the hosts have got to overshoots, however many they are.
// Where rounds are short, the momentum is still fresh, and lengthens the step at less cost.
OuterSettings defaults_for(const control::Membership& membership, std::int64_t round) {
  // On a single host, each rank trains by itself.
  const auto hosts = std::ssize(membership.hosts()) > 1 ? std::ssize(membership.hosts()) : membership.size();
  if (hosts <= 2) return {.rate = 0.6, .momentum = 0.7};
  if (round < kShortestLongRound) return {.rate = 0.5, .momentum = 0.8};
  return {.rate = hosts == 3 ? 0.7 : 0.8, .momentum = 0.7};
}

// Changes are far noisier than this rounding. It makes room for a travelling fragment within two copies.
at::ScalarType dtype_of_momentum(const at::Tensor& parameter) {
  return parameter.scalar_type() == at::kFloat ? at::kBFloat16 : parameter.scalar_type();
}

double power_of_two_below(double value) {
  return std::ldexp(1, std::ilogb(value));
}

}  // namespace

std::vector<at::Tensor> OuterOptimizer::Bucket::views_of(const at::Tensor& flat) const {
  std::vector<at::Tensor> views;
  std::int64_t offset = 0;
  for (const at::Tensor& parameter : parameters) {
    // As in DDP's buckets, values lie in the order that the parameter's do.
    views.push_back(parameter.is_non_overlapping_and_dense()
                        ? flat.as_strided(parameter.sizes(), parameter.strides(), offset)
                        : flat.narrow(0, offset, parameter.numel()).view(parameter.sizes()));
    offset += parameter.numel();
  }
  return views;
}

at::Tensor OuterOptimizer::Bucket::gather() const {
  at::Tensor flat = at::empty({numel}, parameters[0].options());
  at::_foreach_copy_(views_of(flat), parameters);
  return flat;
}

void OuterOptimizer::Bucket::assign(const at::Tensor& flat) {
  at::_foreach_copy_(parameters, views_of(flat));
  work = 0;
  steps = 0;
}

OuterOptimizer::OuterOptimizer(c10::intrusive_ptr<Replica> replica, Subteam host, const Arguments& arguments,
                               std::int64_t steps, const Shards& shards)
    : replica_(std::move(replica)),
      host_(std::move(host)),
      round_(std::get<0>(arguments)),
      fragments_(round_ < kShortestSpreadRound ? 1 : kFragments),
      warmup_(std::get<1>(arguments)),
      rate_(std::get<2>(arguments).value_or(defaults_for(replica_->membership(), round_).rate)),
      momentum_(std::get<3>(arguments).value_or(defaults_for(replica_->membership(), round_).momentum)),
      is_on_cpu_(std::get<4>(arguments)),
      steps_(steps),
      last_contact_(steps),
      before_backward_(std::make_shared<std::function<void()>>([this] { take_anchor(); })) {
  replica_->keep_gradients_within(std::nullopt);
  follow(shards);
  if (is_apart()) go_apart();
}

void OuterOptimizer::follow(const Shards& shards) {
  for (const auto& [key, values] : shards) shards_[key.unsafeGetTensorImpl()] = values;
  for (Bucket& bucket : buckets_) {
    std::ranges::transform(bucket.keys, bucket.parameters.begin(),
                           std::bind_front(&OuterOptimizer::values_of, this));
  }
}

const at::Tensor& OuterOptimizer::values_of(const at::Tensor& key) const {
  const auto found = shards_.find(key.unsafeGetTensorImpl());
  return found == shards_.end() ? key : found->second;
}

void OuterOptimizer::go_apart() {
  std::vector<const Layer*> layers;
  for (const Layer& layer : replica_->layers()) layers.push_back(&layer);
  std::ranges::stable_sort(layers, std::greater(), [](const Layer* each) { return each->packing.numel; });
  std::vector<std::size_t> sizes(fragments_);
  for (const Layer* layer : layers) {
    const at::Tensor& parameter = values_of(layer->parameter);
    const auto smallest = std::ranges::min_element(sizes);
    *smallest += parameter.nbytes();
    const std::int64_t fragment = smallest - sizes.begin();
    auto bucket = std::ranges::find_if(buckets_, [&](const Bucket& each) {
      const at::Tensor& first = each.parameters[0];
      return each.fragment == fragment && first.dtype() == parameter.dtype() &&
             first.device() == parameter.device() &&
             (each.numel + parameter.numel()) * parameter.element_size() <= kLargestBucket;
    });
    if (bucket == buckets_.end()) bucket = buckets_.emplace(bucket);
    bucket->fragment = fragment;
    bucket->names.push_back(layer->name);
    bucket->keys.push_back(layer->parameter);
    bucket->parameters.push_back(parameter);
    bucket->numel += parameter.numel();
  }
  replica_->keep_gradients_within(host_, before_backward_);
  last_contact_ = steps_;
}

// As late as can be, since a program may load weights after the model has been set up.
void OuterOptimizer::take_anchor() {
  if (std::exchange(has_anchor_, true)) return;
  const LastingArithmetic plain;
  for (Bucket& bucket : buckets_) {
    const at::Tensor values = bucket.gather();
    bucket.anchor = is_on_cpu_ ? values.cpu() : values;
    bucket.momentum = at::zeros_like(bucket.anchor, dtype_of_momentum(values));
  }
}

bool OuterOptimizer::end_step(double work) {
  TORCH_CHECK_VALUE(std::isfinite(work) && work >= 0, "a step's work must be finite and 0 or more, got ",
                    work);
  if (++steps_ <= warmup_) {
    if (is_apart()) go_apart();
    return true;
  }
  take_anchor();  // if the step had no backward pass
  replica_->have_hosts_differ(true);
  for (Bucket& bucket : buckets_) {
    bucket.work += work;
    ++bucket.steps;
  }
  const auto turns_by = [&](std::int64_t step) { return (step - warmup_) * fragments_ / round_; };
  if (turns_by(steps_) == turns_by(steps_ - 1)) return false;

  const LastingArithmetic plain;
  const bool is_spread = fragments_ > 1;
  if (is_spread) {
    apply_travelling();
  } else {
    for (Bucket& bucket : buckets_) {
      travelling_.push_back(send(bucket));
      apply_travelling();
    }
  }
  replica_->end_steps_apart(steps_ - std::exchange(last_contact_, steps_));
  for (Bucket& bucket : buckets_) {
    if (is_spread && bucket.fragment == turns_by(steps_) % fragments_) travelling_.push_back(send(bucket));
  }
  return true;
}

bool OuterOptimizer::average() {
  if (!replica_->have_hosts_differ(false)) return false;
  const LastingArithmetic plain;
  if (is_apart()) take_anchor();
  apply_travelling();
  for (Bucket& bucket : buckets_) {
    const at::Tensor change = receive(send(bucket));
    replica_->release_buckets();
    bucket.assign(change.add_(bucket.anchor.to(change.device())));
  }
  return true;
}

// Each rank multiplies its change by its own work, and the mean is divided by the mean work on arrival. So
// nothing waits to learn its share.
OuterOptimizer::Parcel OuterOptimizer::send(Bucket& bucket, bool by_work) {
  Parcel parcel{.bucket = &bucket, .change = bucket.gather()};
  parcel.change.sub_(bucket.anchor.to(parcel.change.device()));
  if (by_work && bucket.steps > 0) {
    const double own = bucket.work / static_cast<double>(bucket.steps);
    parcel.work = at::full({1}, own, at::device(at::kCPU).dtype(at::kDouble));
    parcel.counted = replica_->average_work(parcel.work);
    if (!unit_) mean_work_of(parcel);
    parcel.unit = unit_.value_or(1);
    if (own != parcel.unit) parcel.change.mul_(own / parcel.unit);
  }
  const at::Tensor flat =
      parcel.change.is_complex() ? at::view_as_real(parcel.change).flatten() : parcel.change;
  parcel.reduced = replica_->reduce_changes(flat, bucket.keys, steps_, (steps_ - warmup_) / round_);
  return parcel;
}

double OuterOptimizer::mean_work_of(const Parcel& parcel) {
  parcel.counted->wait();
  const auto mean = parcel.work.item<double>();
  if (mean > 0) unit_ = power_of_two_below(mean);
  return mean;
}

at::Tensor OuterOptimizer::receive(Parcel parcel) {
  const group::ObservedWait observed;
  parcel.reduced->getFuture()->waitAndThrow();
  const double work = parcel.counted ? mean_work_of(parcel) : parcel.unit;
  if (work > 0) return work == parcel.unit ? parcel.change : parcel.change.mul_(parcel.unit / work);
  // No host had a batch, but all may hold a change from before they were last averaged.
  parcel = send(*parcel.bucket, false);
  parcel.reduced->getFuture()->waitAndThrow();
  return parcel.change;
}

void OuterOptimizer::apply_travelling() {
  for (const Parcel& parcel : std::exchange(travelling_, {})) {
    Bucket& bucket = *parcel.bucket;
    const at::Tensor change = receive(parcel);
    if (fragments_ > 1) change.mul_(kFragments / (kFragments - 1.0));
    const at::Tensor momentum =
        bucket.momentum.to(change.options(), false, true).mul_(momentum_).add_(change);
    bucket.momentum.copy_(momentum);
    // A product and a sum in one call are fused on some processors, and the anchors must keep the same bits.
    change.add_(momentum.mul_(momentum_)).mul_(rate_).add_(bucket.anchor.to(change.device()));
    bucket.anchor.copy_(change);
    bucket.assign(change);
  }
  replica_->release_buckets();
}

std::tuple<OuterOptimizer::State, OuterOptimizer::State> OuterOptimizer::state() const {
  State anchors;
  State momenta;
  if (!has_anchor_) return {anchors, momenta};
  for (const Bucket& bucket : buckets_) {
    const std::vector<at::Tensor> anchor = bucket.views_of(bucket.anchor);
    const std::vector<at::Tensor> momentum = bucket.views_of(bucket.momentum);
    for (std::size_t i = 0; i < bucket.names.size(); ++i) {
      anchors.insert(bucket.names[i], anchor[i]);
      momenta.insert(bucket.names[i], momentum[i]);
    }
  }
  return {anchors, momenta};
}

void OuterOptimizer::resume(const State& anchors, const State& momenta) {
  if (anchors.empty() || !is_apart()) return;
  take_anchor();
  const LastingArithmetic plain;
  for (const Bucket& bucket : buckets_) {
    const std::vector<at::Tensor> anchor = bucket.views_of(bucket.anchor);
    const std::vector<at::Tensor> momentum = bucket.views_of(bucket.momentum);
    for (std::size_t i = 0; i < bucket.names.size(); ++i) {
      const std::string& name = bucket.names[i];
      // One that was frozen then, or has another shape now, starts from where it is.
      if (!anchors.contains(name) || anchors.at(name).sizes() != anchor[i].sizes()) continue;
      anchor[i].copy_(anchors.at(name));
      momentum[i].copy_(momenta.at(name));
    }
  }
}

}  // namespace cgx::strategy
