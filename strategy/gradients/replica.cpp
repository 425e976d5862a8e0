#include "strategy/gradients/replica.h"

#include <ATen/ATen.h>
#include <ATen/record_function.h>

#include <bit>
#include <map>
#include <sstream>

#include "base/text.h"
#include "ops/codec/combine.h"
#include "ops/group/description.h"
#include "ops/group/rehearsal.h"
#include "ops/group/work.h"
#include "strategy/gradients/error_probe.h"
#include "strategy/gradients/scales.h"
#include "strategy/tensors/arithmetic.h"
#include "strategy/timing/report.h"

namespace cgx::strategy {
namespace {

constexpr std::int64_t kRoundsBetweenProbes = 50;
constexpr std::int64_t kSyncsBetweenProbes = 16;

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

    const bool follows_rules =
        group.membership().size() > 1 && kind != Kind::kSparse && group::Group::can_compress(parameter);
    layers.push_back({.name = names.at(0),
                      .parameter = parameter,
                      .packing = {parameter.numel(), {}, key_for(names[0])},
                      .entry = run.statistics->add_entry(names[0], parameter.numel(), codec::kExactBits),
                      .names = follows_rules ? names : std::vector<std::string>()});
  }
  return layers;
}

group::WorkPtr followed_by(const group::WorkPtr& work, Finish finish) {
  auto then = [finish = std::move(finish)](c10::ivalue::Future& reduced) {
    c10::IValue result = reduced.value();
    finish();
    return result;
  };
  return c10d::Work::create_from_future(work->getFuture()->then(std::move(then), c10::ListType::ofTensors()));
}

std::size_t bytes_in(const at::Tensor& bucket) {
  return (bucket.is_sparse() ? bucket._values() : bucket).nbytes();
}

}  // namespace

Replica::Replica(std::shared_ptr<Run> run, Subteam ranks, const Subteam& timed,
                 const std::vector<NamedParameter>& parameters, const Wrapping& wrapping,
                 const Replica* earlier)
    : run_(std::move(run)),
      ranks_(std::move(ranks)),
      model_(earlier != nullptr ? earlier->model_ : run_->models++),
      wrapping_(membership().size() > 1 ? wrapping : Wrapping()),
      layers_(enrol(*run_, ranks_.group(), model_, parameters)) {
  if (earlier != nullptr) {
    std::tie(round_, step_changes_, seed_, host_, is_step_open_) = std::tie(
        earlier->round_, earlier->step_changes_, earlier->seed_, earlier->host_, earlier->is_step_open_);
    host_listener_ = earlier->host_listener_;
    has_missed_optimizers_ = true;
  }
  follow_rules();
  if (layers_.empty()) return;
  std::vector<group::TestBucket> buckets;
  for (Layer& layer : layers_) {
    by_parameter_[layer.parameter.unsafeGetTensorImpl()] = &layer;
    const group::TestBucket bucket{layer.parameter.scalar_type(), layer.packing.settings};
    if (!bucket.settings.exact() && std::ranges::count(buckets, bucket) == 0) buckets.push_back(bucket);
  }
  const at::Device device = layers_[0].parameter.device();
  if (!device.is_cpu()) finishing_stream_ = group::side_stream(device);
  const group::Purpose purpose("the rehearsal before training");
  rehearsal_ = group::rehearse(ranks_.group(), device, buckets, run_->asks_for_mpi);

  if (run_->account) return;
  if (run_->chooses_bits && !buckets.empty())
    run_->chooser = std::make_shared<BitChooser>(membership().hosts().size() == 1);
  run_->account = std::make_shared<Account>(timed, membership().members[0].global_rank, device,
                                            [chooser = run_->chooser](int bits, const auto& times) {
                                              if (chooser) chooser->observe(bits, times);
                                            });
  group::WaitObserver::of_this_thread() = run_->account;
}

codec::Settings Replica::settings_for(const Layer& layer, Update update) const {
  const at::Tensor& parameter = layer.parameter;
  if (layer.names.empty()) return {};
  const codec::Settings settings =
      run_->rules.settings_for(layer.names, parameter.dim(), wrapping_.shards * parameter.numel(), update);
  const bool is_compressed = !settings.exact() && ranks_.group()
                                                      .route_for(group::Traffic::Class::kCompressed,
                                                                 parameter.device(), run_->asks_for_mpi)
                                                      .compressed;
  return is_compressed ? settings : codec::Settings();
}

bool Replica::follow_rules() {
  usual_ = run_->rules.usual();
  bool has_changed = false;
  for (Layer& layer : layers_) {
    // What hosts that train apart exchange goes to the outer optimizer.
    const Optimizer optimizer = host_ ? Optimizer() : layer.optimizer;
    const codec::Settings settings = settings_for(layer, optimizer.update);
    has_changed |= std::exchange(layer.packing.settings, settings) != settings;
    layer.packing.scales = settings.exact() ? codec::Scales() : matrix_shape_of(layer.parameter);
    run_->statistics->set_bits(layer.entry, settings.bits);
    run_->statistics->set_optimizer(layer.entry, optimizer);
  }
  return has_changed;
}

void Replica::keep_gradients_within(std::optional<Subteam> host,
                                    std::weak_ptr<std::function<void()>> listener) {
  has_missed_optimizers_ |= host_.has_value();
  host_ = std::move(host);
  host_listener_ = std::move(listener);
  follow_rules();
}

// An optimizer that nobody has announced is seen only once it has taken a step, and a GradScaler may skip the
// first few.
bool Replica::needs_optimizers(bool are_new) const {
  const std::int64_t next = round_ + 1;
  const auto is_unclaimed = [](const Layer& each) { return each.optimizer.update == Update::kNone; };
  // bits="auto" may be exact for a while.
  if (host_ || !(compresses() || run_->chooser)) return false;
  return are_new || has_missed_optimizers_ || (next > 0 && next % kRoundsBetweenProbes == 0) ||
         (std::has_single_bit(static_cast<std::uint64_t>(next)) &&
          std::ranges::any_of(layers_, is_unclaimed));
}

std::string Replica::assign_optimizers(const std::vector<std::tuple<at::Tensor, std::string>>& updated) {
  std::vector<Optimizer> own(layers_.size());
  const at::Tensor table = at::zeros({std::ssize(layers_)}, at::device(at::kCPU).dtype(at::kByte));
  auto* const updates = static_cast<Update*>(table.mutable_data_ptr());
  for (const auto& [parameter, name] : updated) {
    const auto found = by_parameter_.find(parameter.unsafeGetTensorImpl());
    if (found == by_parameter_.end()) continue;
    const std::ptrdiff_t i = found->second - layers_.data();
    if (Optimizer optimizer = optimizer_named(name); optimizer.update > updates[i]) {
      updates[i] = optimizer.update;
      own[i] = std::move(optimizer);
    }
  }
  const group::Purpose purpose("the choice of bits by the optimizers", "optimizers");
  ranks_.group().all_reduce_exactly({table}, {.reduceOp = c10d::ReduceOp::MAX})->wait();
  for (std::size_t i = 0; i < layers_.size(); ++i)
    layers_[i].optimizer = own[i].update == updates[i] ? std::move(own[i]) : Optimizer{updates[i]};
  has_missed_optimizers_ = false;
  const bool has_changed = follow_rules();
  return has_changed && membership().members[membership().rank].global_rank == 0
             ? "cgx: with the optimizers known, " + describe_bytes()
             : "";
}

group::WorkPtr Replica::reduce(const at::Tensor& bucket, const std::vector<at::Tensor>& parameters,
                               std::int64_t bucket_index, bool is_last) {
  RECORD_USER_SCOPE("cgx:bucket");
  const PlainArithmetic plain;
  // Buckets come in order, but DDP can be told to skip unused ones.
  if (bucket_index <= last_bucket_) begin_round();
  last_bucket_ = bucket_index;

  Finish arrive;
  if (is_last) {  // the backward pass is over, and all further time is spent waiting
    run_->account->turn_to(Account::Activity::kGradientWait);
    arrive = [account = run_->account, ends = std::exchange(is_step_open_, false), bits = usual_.bits] {
      account->turn_to(Account::Activity::kCompute);
      if (ends) account->end_step(1, bits);
    };
  }
  const group::Purpose purpose("the gradients of a backward pass", "gradients");
  if (!host_) return send(bucket, parameters, round_ % kRoundsBetweenProbes == 0, std::move(arrive));
  hosts_differ_ = true;
  run_->statistics->add_bytes(static_cast<std::int64_t>(bytes_in(bucket)), 0);
  const group::WorkPtr work = host_->group().all_reduce_exactly({bucket}, {.reduceOp = c10d::ReduceOp::AVG});
  return arrive ? followed_by(work, std::move(arrive)) : work;
}

group::WorkPtr Replica::reduce_changes(const at::Tensor& bucket, const std::vector<at::Tensor>& parameters,
                                       std::int64_t step, std::int64_t syncs) {
  RECORD_USER_SCOPE("cgx:synchronize");
  const group::Purpose purpose("the synchronisation of the hosts", "changes");
  seed_ = codec::mix(1, step);
  return send(bucket, parameters, syncs % kSyncsBetweenProbes == 1, {});
}

group::WorkPtr Replica::average_work(const at::Tensor& work) {
  const group::Purpose purpose("the work that the hosts have done", "work");
  return side_reduce()(work, c10d::ReduceOp::AVG);
}

void Replica::end_steps_apart(std::int64_t steps) {
  if (model_ > 0) return;
  run_->account->end_step(steps, usual_.bits);
  run_->account->share();
}

group::WorkPtr Replica::send(const at::Tensor& bucket, const std::vector<at::Tensor>& parameters, bool probes,
                             Finish last) {
  const auto finishes = std::make_shared<std::vector<Finish>>();
  // DDP presents complex gradients as pairs of floats.
  const bool packable = group::Group::can_compress(bucket) && !parameters.at(0).is_complex();
  group::WorkPtr work =
      packable ? reduce_packed(bucket, parameters, probes, *finishes) : reduce_exactly(bucket, parameters);
  std::erase_if(*finishes, std::logical_not());
  if (finishes->empty() && !last) return work;

  finishes_.push_back(finishes);
  return followed_by(work, [finishes, last = std::move(last), stream = finishing_stream_] {
    const PlainArithmetic plain;
    const auto steps = [&] {
      for (auto step = finishes->rbegin(); step != finishes->rend(); ++step) (*step)();
    };
    stream && !finishes->empty() ? group::detour(*stream, steps) : steps();
    if (last) last();
  });
}

void Replica::begin_round() {
  // Only now are all of Fabric's models known.
  if (round_ < 0) group::with_torch_errors([&] { run_->rules.check_patterns(run_->names); });
  ++round_;
  seed_ = run_->ignores_steps ? codec::mix(0, round_)
                              : codec::mix(step_changes_ == run_->step_changes ? seed_ : 0, run_->step);
  step_changes_ = run_->step_changes;
  run_->statistics->reach_step(round_ + 1);
  run_->statistics->add_bytes(wrapping_.exact_bytes, host_ ? 0 : wrapping_.exact_bytes);
  if (const auto listener = host_listener_.lock()) (*listener)();
  if (!host_) finishes_.clear();
  if (!host_ && model_ == 0) {
    end_round();
    is_step_open_ = true;
    run_->account->share();
    if (run_->chooser) run_->rules.set_bits(run_->chooser->next_bits());
  }
  if (usual_ != run_->rules.usual()) follow_rules();
  if (const std::string warning = run_->statistics->take_warning(); !warning.empty()) {
    TORCH_WARN(warning);
  }
}

void Replica::reduce_gradient(const at::Tensor& gradient, const at::Tensor& parameter, std::int64_t index) {
  const at::NoGradGuard no_grad;
  // As in DDP's buckets, values lie in the order that the parameter's do, and complex ones are pairs.
  at::Tensor copy = gradient.is_sparse() ? gradient : at::empty_like(parameter, gradient.options());
  copy.copy_(gradient);
  at::Tensor bucket = copy.is_sparse() ? copy : copy.as_strided({copy.numel()}, {1});
  if (bucket.is_complex()) bucket = at::view_as_real(bucket).flatten();
  const group::WorkPtr work = reduce(bucket, {parameter}, index, false);
  const group::ObservedWait observed;
  work->getFuture()->waitAndThrow();
  gradient.copy_(copy);
}

void Replica::end_round() {
  if (std::exchange(is_step_open_, false)) run_->account->end_step(1, usual_.bits);
}

std::vector<at::Tensor> Replica::parameters_to_probe() const {
  std::vector<at::Tensor> parameters;
  if (host_ || (round_ + 1) % kRoundsBetweenProbes != 0) return parameters;
  for (const Layer& layer : layers_) {
    if (!layer.packing.settings.exact()) parameters.push_back(layer.parameter);
  }
  return parameters;
}

void Replica::assign_second_moments(const std::vector<std::optional<at::Tensor>>& moments) {
  std::size_t next = 0;
  for (Layer& layer : layers_) {
    if (layer.packing.settings.exact()) continue;
    const std::optional<at::Tensor>& moment = moments.at(next++);
    // SOAP's belong to a rotated gradient.
    if (moment && layer.optimizer.update != Update::kMatrix) layer.second_moment = *moment;
  }
}

group::WorkPtr Replica::reduce_packed(const at::Tensor& bucket, const std::vector<at::Tensor>& parameters,
                                      bool probes, std::vector<Finish>& finishes) {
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
  count_bytes(plan.raw_bytes(), compressed.empty() ? plan.raw_bytes() : plan.packed_bytes());

  if (probes) finishes.push_back(probe_errors(compressed, round_, side_reduce(), run_->statistics));
  finishes.push_back(share_scales(compressed, side_reduce()));
  return ranks_.group().all_reduce(bucket, {.parameters = std::move(plan.parameters),
                                            .average = true,
                                            .seed = seed_,
                                            .asks_for_mpi = run_->asks_for_mpi});
}

group::WorkPtr Replica::reduce_exactly(const at::Tensor& bucket, const std::vector<at::Tensor>& parameters) {
  for (const at::Tensor& parameter : parameters)
    run_->statistics->set_bits(layer_of(parameter).entry, codec::kExactBits);
  count_bytes(bytes_in(bucket), bytes_in(bucket));
  return ranks_.group().all_reduce_exactly({bucket}, {.reduceOp = c10d::ReduceOp::AVG});
}

// While hosts train apart, what would have been sent is their gradients, and those are counted already.
void Replica::count_bytes(std::size_t raw, std::size_t sent) {
  if (wrapping_.reduces_all_shards) raw /= 2;  // a reduce-scatter is half of an all-reduce
  run_->statistics->add_bytes(host_ ? 0 : static_cast<std::int64_t>(raw), static_cast<std::int64_t>(sent));
}

SideReduce Replica::side_reduce() {
  return [this](const at::Tensor& tensor, c10d::ReduceOp::RedOpType op) {
    count_bytes(0, tensor.nbytes());
    return ranks_.group().all_reduce_exactly({tensor}, {.reduceOp = op});
  };
}

Layer& Replica::layer_of(const at::Tensor& parameter) {
  const auto found = by_parameter_.find(parameter.unsafeGetTensorImpl());
  TORCH_CHECK(found != by_parameter_.end(), "cgx got the gradient of a parameter of shape ",
              parameter.sizes(), " that the model did not have when its hook was registered");
  return *found->second;
}

double Replica::raw_bytes() const {
  std::size_t bytes = 0;
  for (const Layer& layer : layers_) bytes += layer.parameter.nbytes();
  return static_cast<double>(bytes);
}

double Replica::packed_bytes() const {
  std::size_t bytes = 0;
  for (const Layer& layer : layers_) {
    const collective::Parameter& packing = layer.packing;
    bytes +=
        packing.settings.exact()
            ? layer.parameter.nbytes()
            : codec::packed_size(packing.settings, group::Group::dtype_of(layer.parameter), packing.numel) +
                  packing.scales.size();
  }
  return static_cast<double>(bytes);
}

Bytes Replica::bytes() const {
  // A reduce-scatter is half of an all-reduce, and ours reduces all the shards.
  const bool is_fsdp = wrapping_.reduces_all_shards;
  const auto copies = static_cast<double>(is_fsdp ? wrapping_.shards : 1);
  return {.raw = copies * raw_bytes() / (is_fsdp ? 2 : 1),
          .packed = copies * packed_bytes(),
          .exact = static_cast<double>(wrapping_.exact_bytes),
          .is_sharded = is_fsdp || wrapping_.shards > 1,
          .is_one_host = membership().hosts().size() == 1};
}

bool Replica::compresses() const {
  return std::ranges::any_of(layers_, [](const Layer& each) { return !each.packing.settings.exact(); });
}

std::string Replica::describe_bytes() const {
  std::map<std::pair<std::string, std::string>, int> counts;  // by the settings and the reason for them
  for (const Layer& layer : layers_) {
    const codec::Settings& settings = layer.packing.settings;
    const bool has_extra = !settings.exact() && settings.bits > settings_for(layer, Update::kNone).bits;
    ++counts[{codec::describe(settings), has_extra ? ", as " + reason_for_extra_bits(layer.optimizer) : ""}];
  }
  std::string text = describe_saving(bytes(), run_->given);
  for (const auto& [kind, count] : counts)
    text += concat("\n  ", kind.first, ": ", count_of(count, "parameter"), kind.second);
  const std::string warning = run_->given.sync_every > 1 ? "" : warning_about_exact_bytes(bytes());
  return warning.empty() ? text : text + "\n  " + warning;
}

std::string Replica::summary() const {
  if (membership().size() == 1) return "cgx: one process, so gradients are neither sent nor compressed";
  std::ostringstream text;
  text << "cgx: " << describe_bytes();
  if (run_->chooser) text << "\n  bits=\"auto\" tries other settings too, and then says which it chose";
  for (const std::string& line : split(rehearsal_, "\n")) text << "\n  " << line;
  return text.str();
}

std::string Replica::report() {
  constexpr double kShareOfRunForTiming = 0.02;
  constexpr double kLongestTiming = 2;
  const PlainArithmetic plain;
  group::WaitObserver::of_this_thread().reset();
  run_->account->share_all();
  const Breakdown& breakdown = run_->account->breakdown();
  if (breakdown.steps() == 0 || membership().size() == 1) return "";
  Traffic traffic{.bits = usual_.bits,
                  .chooses_bits = run_->chooses_bits,
                  .trains_apart = host_.has_value(),
                  .bytes = bytes(),
                  .given = run_->given};
  const Layer& largest = *std::ranges::max_element(layers_, {}, [](const Layer& each) {
    return std::pair(!each.packing.settings.exact(), each.packing.numel);
  });
  if (compresses() && !wrapping_.reduces_all_shards) {
    const group::Purpose purpose("the timing of the links at the end of the fit");
    const double seconds = kShareOfRunForTiming * breakdown.steps() * breakdown.mean().total();
    const group::Measurement timed = group::time_all_reduce(
        ranks_.group(), largest.parameter.device(),
        {largest.parameter.scalar_type(), largest.packing.settings}, run_->asks_for_mpi,
        std::min(seconds, kLongestTiming), std::llround(raw_bytes()));
    const double scale = std::max(1.0, raw_bytes() / static_cast<double>(timed.bytes));
    traffic.exact_seconds = scale * timed.exact_seconds;
    traffic.compressed_seconds = scale * timed.compressed_seconds;
  }
  return describe_run(breakdown, traffic);
}

}  // namespace cgx::strategy
