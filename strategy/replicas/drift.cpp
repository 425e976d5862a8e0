#include "strategy/replicas/drift.h"

#include <ATen/ATen.h>

#include <bit>
#include <cmath>

#include "base/hash.h"
#include "base/text.h"
#include "ops/group/description.h"
#include "strategy/gradients/rules.h"
#include "strategy/tensors/arithmetic.h"
#include "strategy/tensors/sketch.h"

namespace cgx::strategy {
namespace {

constexpr std::int64_t kLongestInterval = 512;

// A sketch is this many sums, each over a share of the values with random signs. The distance between two
// sketches is then about that between the tensors.
constexpr std::int64_t kSums = 16;

// What a rank says of a parameter. The last row has the batch's sketch, and the processor in place of a rate.
enum Column : std::uint8_t { kMovement = 0, kNorm = kSums, kDistanceMoved, kRate, kColumns };

// Rounding may move replicas apart by this share of a parameter's norm, once and for each step. A small
// parameter is allowed as much as one of typical weights, as its updates may be far larger than it is.
constexpr double kRoundingOnce = 1e-5;
constexpr double kRoundingPerStep = 1e-6;
constexpr double kTypicalWeight = 0.1;
// On unlike processors, an optimizer that works in half precision, as Muon does, differs by a share of its
// update.
constexpr double kShareOfUpdate = 0.03;

// A row of kSums for each tensor.
at::Tensor short_sketches_of(const std::vector<at::Tensor>& tensors, const at::Device& device) {
  const at::Tensor sums =
      sketches_of(tensors, device).view({std::ssize(tensors), codec::sketch::kWidth / kSums, kSums}).sum(1);
  // Replicas that have all diverged are still alike.
  return sums.nan_to_num_(1e18, 1e18, -1e18);
}

std::vector<at::Tensor> values_of(const std::vector<DriftCheck::Parameter>& parameters) {
  return c10::fmap(parameters, [](const DriftCheck::Parameter& each) { return std::get<at::Tensor>(each); });
}

double distance_between(const float* one, const float* other) {
  double sum = 0;
  for (std::int64_t i = 0; i < kSums; ++i) sum += std::pow(static_cast<double>(one[i]) - other[i], 2);
  return std::sqrt(sum);
}

double epsilon_of(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kBFloat16 ? 0x1p-8 : tensor.scalar_type() == at::kHalf ? 0x1p-11 : 0;
}

}  // namespace

DriftCheck::DriftCheck(Subteam ranks, const std::string& processor, const std::vector<Parameter>& parameters)
    : ranks_(std::move(ranks)), processor_(static_cast<float>(hash_of(processor) >> 40)) {
  if (!ranks_.group().checks_agreement() || ranks_.membership().size() == 1 || parameters.empty()) return;
  const LastingArithmetic plain;
  device_ = std::get<at::Tensor>(parameters[0]).device();
  const at::Tensor sketches = short_sketches_of(values_of(parameters), *device_);
  for (std::int64_t row = 0; row < std::ssize(parameters); ++row)
    histories_[std::get<std::string>(parameters[row])].seen = sketches[row];
}

bool DriftCheck::is_due() const {
  const auto step = static_cast<std::uint64_t>(steps_ + 1);
  return device_ && (step % kLongestInterval == 0 || std::has_single_bit(step));
}

void DriftCheck::see_batch(const std::vector<at::Tensor>& tensors) {
  const LastingArithmetic plain;
  if (device_) batch_ = short_sketches_of(tensors, *device_).sum(0);
}

bool DriftCheck::count_step() {
  const bool due = is_due();
  ++steps_;
  return due;
}

void DriftCheck::start(const std::vector<Parameter>& parameters, const std::string& occasion) {
  if (!device_) return;
  const LastingArithmetic plain;
  const at::Tensor zeros = at::zeros({kSums}, at::TensorOptions(*device_).dtype(at::kFloat));
  const at::Tensor batch = batch_.defined() ? std::exchange(batch_, {}) : zeros;
  const at::Tensor now = at::cat({short_sketches_of(values_of(parameters), *device_), batch.unsqueeze(0)});
  // The rows are gathered, and then worked on together: a launch for each parameter would stall a GPU.
  std::vector<at::Tensor> compared;
  std::vector<at::Tensor> seen;
  std::vector<float> rates;
  for (const auto& [name, values, rate, is_reduced] : parameters) {
    const at::Tensor row = now[std::ssize(rates)];
    const History before = std::exchange(histories_[name], {row, row});
    compared.push_back(before.compared.defined() ? before.compared : zeros);
    seen.push_back(before.seen.defined() ? before.seen : row);
    rates.push_back(static_cast<float>(rate));
  }
  compared.push_back(zeros);
  seen.push_back(batch);
  rates.push_back(processor_);

  const auto norms_of = [](const at::Tensor& rows) { return rows.norm(2, 1, /*keepdim=*/true); };
  const at::Tensor own =
      at::cat({now - at::stack(compared), norms_of(now), norms_of(now - at::stack(seen)),
               at::tensor(rates, at::kFloat).to(zeros.options(), /*non_blocking=*/true).unsqueeze(1)},
              1);
  const at::Tensor extremes = at::stack({own, -own});
  const group::Purpose purpose("the comparison of the replicas " + occasion, "replicas");
  comparison_ = {parameters,
                 steps_,
                 steps_ - std::exchange(compared_step_, steps_),
                 std::exchange(reductions_, 0) > 0,
                 own,
                 extremes,
                 ranks_.group().all_reduce_exactly({extremes}, {.reduceOp = c10d::ReduceOp::MAX})};
  if (extremes.is_cpu()) return;
  comparison_->work->wait();  // only the stream waits
  comparison_->on_host.emplace(extremes);
}

std::string DriftCheck::finish() {
  if (!comparison_) return "";
  const LastingArithmetic plain;
  const Comparison comparison = *std::exchange(comparison_, std::nullopt);
  if (!comparison.on_host) comparison.work->wait();
  const at::Tensor extremes = comparison.on_host ? comparison.on_host->wait() : comparison.extremes;
  const at::Tensor maxima = extremes[0];
  const at::Tensor minima = -extremes[1];
  const auto most = [&](std::int64_t row) { return maxima.const_data_ptr<float>() + row * kColumns; };
  const auto least = [&](std::int64_t row) { return minima.const_data_ptr<float>() + row * kColumns; };

  const std::int64_t last = std::ssize(comparison.parameters);
  const bool mixed_processors = most(last)[kRate] != least(last)[kRate];
  for (std::int64_t row = 0; row < last; ++row) {
    const auto& values = std::get<at::Tensor>(comparison.parameters[row]);
    const double norm = most(row)[kNorm];
    double allowance = (kRoundingOnce + kRoundingPerStep * static_cast<double>(comparison.interval)) *
                       std::max(norm, kTypicalWeight * std::sqrt(values.numel()));
    if (mixed_processors && most(row)[kRate] == least(row)[kRate]) {
      allowance += kShareOfUpdate * most(row)[kDistanceMoved] + epsilon_of(values) * norm;
    }
    if (distance_between(most(row), least(row)) > allowance) {
      has_found_drift_ = true;
      report(comparison, row, allowance);
    }
  }

  // One such batch may be chance, and a batch of zeros only stands in for data that comes another way.
  if (most(last)[kNorm] == 0) return "";
  if (distance_between(most(last), least(last)) > 0) same_batches_.reset();
  if (!same_batches_ || ++*same_batches_ != 2) return "";
  return "cgx: all ranks train on the same batches, so the others add nothing to one "
         "rank's gradient. An IterableDataset must take its rank's share of the data "
         "itself, and any other dataset needs a DistributedSampler";
}

void DriftCheck::report(const Comparison& comparison, std::int64_t row, double allowance) const {
  const control::Membership& membership = ranks_.membership();
  const at::Tensor all = at::zeros({membership.size(), kColumns}, at::kFloat);
  all[membership.rank].copy_(comparison.own[row]);
  const group::Purpose purpose("the search for the replica that differs", "replicas");
  ranks_.group().all_reduce_exactly({all}, {})->wait();
  const auto of = [&](int rank) { return all.const_data_ptr<float>() + std::int64_t{rank} * kColumns; };

  // The largest set of alike replicas is taken to be right. Over many ranks, no two need be far apart.
  double widest = 0;
  for (int rank = 0; rank < membership.size(); ++rank)
    widest = std::max(widest, distance_between(of(0), of(rank)));
  std::vector<int> alike;
  std::vector<int> others;
  for (int center = 0; center < membership.size(); ++center) {
    std::vector<int> near;
    std::vector<int> far;
    for (int rank = 0; rank < membership.size(); ++rank) {
      (distance_between(of(center), of(rank)) < std::min(allowance, widest / 2) ? near : far).push_back(rank);
    }
    if (near.size() > alike.size()) std::tie(alike, others) = std::pair(near, far);
  }

  const auto& [name, values, rate, is_reduced] = comparison.parameters[row];
  const float other_rate = of(others.at(0))[kRate];
  std::string cause =
      "something that differs between the ranks has changed it or its gradient: a hook, the optimizer's "
      "settings or state, or a backward pass that DDP did not see, such as loss.backward() in place of "
      "self.manual_backward(loss)";
  if (!is_reduced) {
    cause =
        "it was added to the model, or unfrozen within a forward pass, after DDP had wrapped the model, so "
        "its gradient is not averaged. Add it before training starts, and unfreeze it between batches";
  } else if (other_rate != of(alike[0])[kRate]) {
    cause = concat("its learning rate is ", other_rate, " on ", membership.describe(others[0]), " and ",
                   of(alike[0])[kRate], " on ", membership.describe(alike[0]),
                   ". A scheduler that follows a metric needs that metric logged with sync_dist=True");
  } else if (!comparison.has_reduced && comparison.interval > 0) {
    cause =
        "no gradients were averaged. Under manual optimization call self.manual_backward(loss), not "
        "loss.backward(). With Fabric, call the model that setup() returned";
  }
  TORCH_CHECK(false, "cgx: the replicas have drifted apart by step ", comparison.step, " of this run: '",
              plain_name(name), "' on ", membership.describe(others), " differs from that on ",
              membership.describe(alike), ". The likely cause: ", cause,
              ". If they are meant to differ, set CGX_CHECK_AGREEMENT=0");
}

}  // namespace cgx::strategy
