#include "strategy/replica.h"

#include <ATen/ATen.h>

#include <iomanip>
#include <map>
#include <sstream>

#include "base/text.h"
#include "ops/codec/combine.h"
#include "ops/group/description.h"
#include "ops/group/rehearsal.h"
#include "ops/group/work.h"
#include "strategy/scales.h"

namespace cgx::strategy {
namespace {

constexpr std::int64_t kRoundsBetweenProbes = 50;

// A backward pass may run under autocast, or build a graph.
struct PlainArithmetic {
  at::NoGradGuard no_grad;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

// Not std::hash, which may differ between the hosts' standard libraries.
std::uint64_t key_for(const std::string& name) {
  std::uint64_t key = 0;
  for (const unsigned char letter : name) key = codec::mix(key, letter);
  return key;
}

std::vector<Layer> enrol(Run& run, group::Group& group, int model,
                         const std::vector<NamedParameter>& parameters) {
  std::vector<Layer> layers;
  for (const auto& [given_names, parameter, kind] : parameters) {
    std::vector<std::string> names;
    for (const std::string& name : given_names) {
      if (model > 0) names.push_back(std::to_string(model) + ":" + plain_name(name));
      names.push_back(plain_name(name));
    }
    run.names.insert(run.names.end(), names.begin(), names.end());
    if (kind == Kind::kAbsent) continue;

    codec::Settings settings;
    if (group.membership().size() > 1 && kind != Kind::kSparse && group::Group::can_compress(parameter)) {
      settings = run.rules.settings_for(names, parameter.dim(), parameter.numel());
    }
    if (!settings.exact() &&
        !group.route_for(group::Traffic::Class::kCompressed, parameter.device(), run.asks_for_mpi)
             .compressed) {
      settings = {};
    }
    const codec::Scales shape = settings.exact() ? codec::Scales() : matrix_shape_of(parameter);
    layers.push_back({.name = names.at(0),
                      .parameter = parameter,
                      .packing = {parameter.numel(), settings, key_for(names[0]), shape},
                      .entry = run.statistics->add_entry(names[0], parameter.numel(), settings.bits)});
  }
  return layers;
}

std::string size_in_words(double bytes) {
  const char* unit = "B";
  for (const char* larger : {"kB", "MB", "GB"}) {
    if (bytes < 999.5) break;
    bytes /= 1000;
    unit = larger;
  }
  std::ostringstream text;
  text << std::setprecision(3) << bytes << ' ' << unit;
  return text.str();
}

}  // namespace

Replica::Replica(std::shared_ptr<Run> run, std::shared_ptr<group::Group> group,
                 const std::vector<NamedParameter>& parameters, const Replica* earlier)
    : run_(std::move(run)),
      group_(std::move(group)),
      model_(earlier != nullptr ? earlier->model_ : run_->models++),
      layers_(enrol(*run_, *group_, model_, parameters)) {
  if (earlier != nullptr) {
    std::tie(round_, step_changes_, seed_) =
        std::tie(earlier->round_, earlier->step_changes_, earlier->seed_);
  }
  if (layers_.empty()) return;
  std::int64_t largest = 0;
  std::vector<group::TestBucket> buckets;
  for (Layer& layer : layers_) {
    by_parameter_[layer.parameter.unsafeGetTensorImpl()] = &layer;
    largest = std::max(largest, layer.packing.numel);
    const group::TestBucket bucket{layer.parameter.scalar_type(), layer.packing.settings};
    if (!bucket.settings.exact() && std::ranges::count(buckets, bucket) == 0) buckets.push_back(bucket);
  }
  const at::Device device = layers_[0].parameter.device();
  probe_ = ErrorProbe(largest, device);
  if (!device.is_cpu()) finishing_stream_ = group::side_stream(device);
  const group::Purpose purpose("the rehearsal before training");
  rehearsal_ = group::rehearse(*group_, device, buckets, run_->asks_for_mpi);
}

group::WorkPtr Replica::reduce(const at::Tensor& bucket, const std::vector<at::Tensor>& parameters,
                               std::int64_t bucket_index, bool is_last) {
  const PlainArithmetic plain;
  const group::Purpose purpose("the gradients of a backward pass", "gradients");
  // Buckets come in order, but DDP can be told to skip unused ones.
  if (bucket_index <= last_bucket_) begin_round();
  last_bucket_ = bucket_index;

  // With the last bucket the backward pass is over, and all further time is spent waiting.
  const auto wait_begin = is_last ? std::make_shared<Instant>(bucket.device()) : nullptr;
  const auto finishes = std::make_shared<std::vector<Finish>>();
  // DDP presents complex gradients as pairs of floats.
  const bool packable = group::Group::can_compress(bucket) && !parameters.at(0).is_complex();
  group::WorkPtr work =
      packable ? reduce_packed(bucket, parameters, *finishes) : reduce_exactly(bucket, parameters);
  std::erase_if(*finishes, std::logical_not());
  if (finishes->empty() && !is_last) return work;

  finishes_.push_back(finishes);
  auto finish = [finishes, wait_begin, device = bucket.device(), stream = finishing_stream_,
                 statistics = run_->statistics](c10::ivalue::Future& reduced) {
    c10::IValue result = reduced.value();
    const PlainArithmetic plain_here;
    const auto steps = [&] {
      for (auto step = finishes->rbegin(); step != finishes->rend(); ++step) (*step)();
    };
    stream && !finishes->empty() ? group::detour(*stream, steps) : steps();
    if (wait_begin) statistics->add_wait(std::move(*wait_begin), Instant(device));
    return result;
  };
  return c10d::Work::create_from_future(
      work->getFuture()->then(std::move(finish), c10::ListType::ofTensors()));
}

void Replica::begin_round() {
  // Only now are all of Fabric's models known.
  if (round_ < 0) group::with_torch_errors([&] { run_->rules.check_patterns(run_->names); });
  ++round_;
  seed_ = run_->ignores_steps ? codec::mix(0, round_)
                              : codec::mix(step_changes_ == run_->step_changes ? seed_ : 0, run_->step);
  step_changes_ = run_->step_changes;
  finishes_.clear();
  run_->statistics->reach_step(round_ + 1);
  if (const std::string warning = run_->statistics->take_warning(); !warning.empty()) TORCH_WARN(warning);
}

std::vector<at::Tensor> Replica::parameters_to_probe() const {
  std::vector<at::Tensor> parameters;
  if ((round_ + 1) % kRoundsBetweenProbes != 0) return parameters;
  for (const Layer& layer : layers_) {
    if (!layer.packing.settings.exact()) parameters.push_back(layer.parameter);
  }
  return parameters;
}

void Replica::assign_second_moments(const std::vector<std::optional<at::Tensor>>& moments) {
  std::size_t next = 0;
  for (Layer& layer : layers_) {
    if (!layer.packing.settings.exact()) layer.second_moment = moments.at(next++).value_or(at::Tensor());
  }
}

group::WorkPtr Replica::reduce_packed(const at::Tensor& bucket, const std::vector<at::Tensor>& parameters,
                                      std::vector<Finish>& finishes) {
  collective::Reduction plan{.dtype = group::Group::dtype_of(bucket), .parameters = {}};
  plan.parameters.reserve(parameters.size());  // the gradients point into it
  std::vector<Gradient> compressed;
  std::int64_t offset = 0;
  for (const at::Tensor& parameter : parameters) {
    Layer& layer = layer_of(parameter);
    plan.parameters.push_back(layer.packing);
    if (!layer.packing.settings.exact() && layer.packing.numel > 0) {
      compressed.push_back({&layer, &plan.parameters.back(), &bucket, offset});
    }
    offset += layer.packing.numel;
  }
  TORCH_CHECK(offset == bucket.numel(), "cgx expected a bucket of ", offset, " values, but DDP gave it ",
              bucket.numel(), ". Was a parameter resized after the model was wrapped?");
  run_->statistics->add_bytes(
      static_cast<std::int64_t>(plan.raw_bytes()),
      static_cast<std::int64_t>(compressed.empty() ? plan.raw_bytes() : plan.packed_bytes()));

  if (round_ % kRoundsBetweenProbes == 0) {
    finishes.push_back(probe_.start(compressed, round_, side_reduce(), run_->statistics));
  }
  finishes.push_back(share_scales(compressed, side_reduce()));
  return group_->all_reduce(bucket, {.parameters = std::move(plan.parameters),
                                     .average = true,
                                     .seed = seed_,
                                     .asks_for_mpi = run_->asks_for_mpi});
}

group::WorkPtr Replica::reduce_exactly(const at::Tensor& bucket, const std::vector<at::Tensor>& parameters) {
  for (const at::Tensor& parameter : parameters) run_->statistics->mark_exact(layer_of(parameter).entry);
  const auto bytes = static_cast<std::int64_t>((bucket.is_sparse() ? bucket._values() : bucket).nbytes());
  run_->statistics->add_bytes(bytes, bytes);
  return group_->all_reduce_exactly({bucket}, {.reduceOp = c10d::ReduceOp::AVG});
}

SideReduce Replica::side_reduce() {
  return [this](const at::Tensor& tensor, c10d::ReduceOp::RedOpType op) {
    run_->statistics->add_bytes(0, static_cast<std::int64_t>(tensor.nbytes()));
    return group_->all_reduce_exactly({tensor}, {.reduceOp = op});
  };
}

Layer& Replica::layer_of(const at::Tensor& parameter) {
  const auto found = by_parameter_.find(parameter.unsafeGetTensorImpl());
  TORCH_CHECK(found != by_parameter_.end(), "cgx got the gradient of a parameter of shape ",
              parameter.sizes(), " that the model did not have when its hook was registered");
  return *found->second;
}

std::string Replica::summary() const {
  if (group_->membership().size() == 1)
    return "cgx: one process, so gradients are neither sent nor compressed";
  std::map<std::string, int> counts;
  double raw = 0;
  double sent = 0;
  for (const auto& [name, parameter, packing, entry, moment] : layers_) {
    ++counts[codec::describe(packing.settings)];
    const std::size_t bytes = parameter.numel() * parameter.element_size();
    raw += static_cast<double>(bytes);
    sent += static_cast<double>(
        packing.settings.exact()
            ? bytes
            : codec::packed_size(packing.settings, group::Group::dtype_of(parameter), packing.numel));
    sent += static_cast<double>(packing.scales.size());
  }
  std::ostringstream text;
  text << "cgx: each step's " << size_in_words(raw) << " of gradients travel as " << size_in_words(sent)
       << ", " << std::fixed << std::setprecision(1) << (sent > 0 ? raw / sent : 1) << "x fewer bytes";
  for (const auto& [settings, count] : counts) {
    text << "\n  " << settings << ": " << count << (count == 1 ? " parameter" : " parameters");
  }
  for (const std::string& line : split(rehearsal_, "\n")) text << "\n  " << line;
  return text.str();
}

}  // namespace cgx::strategy
