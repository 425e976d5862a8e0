#pragma once

#include <torch/custom_class.h>

#include <limits>
#include <memory>
#include <optional>
#include <unordered_map>

#include "strategy/gradients/layer.h"
#include "strategy/gradients/run.h"
#include "strategy/gradients/saving.h"
#include "strategy/step/group_team.h"

namespace cgx::strategy {

// How a parameter's gradient arrives.
enum class Kind : std::uint8_t {
  kDense,
  kSparse,
  kAbsent,  // frozen, or DDP is told to ignore it
};

struct NamedParameter {
  std::vector<std::string> names;
  at::Tensor parameter;
  Kind kind;
};

// What a replica is of a model, and what travels beside its gradients.
struct Wrapping {
  std::int64_t exact_bytes =
      0;                    // in each round: DDP's buffers, or the weights that FSDP gathers between hosts
  std::int64_t shards = 1;  // each parameter is one of so many
  bool reduces_all_shards = false;  // in place of FSDP's reduce-scatter
};

// One rank's copy of one model, or of its shards: turns each bucket into one all-reduce. A round is one
// backward pass that reduces. Its seed follows from the trainer's step and the rounds made during that step,
// so a resumed run repeats an unbroken one. DDP calls this from one thread at a time.
class Replica final : public torch::CustomClassHolder {
 public:
  // If `earlier` is given, this takes its place, as the same model with other parameters to reduce.
  // The ranks of `timed` share their times, and so choose the same bits. They include those of other shards.
  Replica(std::shared_ptr<Run> run, Subteam ranks, const Subteam& timed,
          const std::vector<NamedParameter>& parameters, const Wrapping& wrapping, const Replica* earlier);

  group::WorkPtr reduce(const at::Tensor& bucket, const std::vector<at::Tensor>& parameters,
                        std::int64_t bucket_index, bool is_last);

  // For torch's Python reducer, which has no buckets: averages one gradient in place, as a bucket of its own.
  void reduce_gradient(const at::Tensor& gradient, const at::Tensor& parameter, std::int64_t index);

  // For a caller that cannot say which bucket is the last, once all have arrived.
  void end_round();

  // Whether the next round must be preceded by `assign_optimizers`. `are_new` says that all ranks have been
  // given another optimizer or group of parameters.
  bool needs_optimizers(bool are_new) const;
  // Takes parameters with their optimizers' names. This is a collective, as a rank may see only some of them.
  // If it changes any bits, the first rank gets a new summary.
  std::string assign_optimizers(const std::vector<std::tuple<at::Tensor, std::string>>& updated);

  // The compressed parameters, if the next round measures their error, and otherwise none. The optimizer's
  // second moments for those may then be assigned, in that order.
  std::vector<at::Tensor> parameters_to_probe() const;
  void assign_second_moments(const std::vector<std::optional<at::Tensor>>& moments);

  bool compresses() const;
  std::string summary() const;
  // The lines at the end of a fit. This is a collective, which times the links for a moment.
  std::string report();

  // The rest is for the OuterOptimizer.
  const control::Membership& membership() const { return ranks_.membership(); }
  const std::vector<Layer>& layers() const { return layers_; }
  // With a `host`, gradients are averaged only over its ranks, and exactly. `listener` is called in each
  // such round, for as long as it lives.
  void keep_gradients_within(std::optional<Subteam> host, std::weak_ptr<std::function<void()>> listener = {});
  // Returns what it was before. Any round within a host sets it.
  bool have_hosts_differ(bool differ) { return std::exchange(hosts_differ_, differ); }
  // Averages a bucket of changes to these parameters over all ranks. `syncs` are those that they have had.
  group::WorkPtr reduce_changes(const at::Tensor& bucket, const std::vector<at::Tensor>& parameters,
                                std::int64_t step, std::int64_t syncs);
  group::WorkPtr average_work(const at::Tensor& work);
  void release_buckets() { finishes_.clear(); }  // once all have been waited for
  void end_steps_apart(std::int64_t steps);

 private:
  codec::Settings settings_for(const Layer& layer, Update update) const;
  // Returns whether any layer's settings have changed.
  bool follow_rules();
  void begin_round();
  group::WorkPtr send(const at::Tensor& bucket, const std::vector<at::Tensor>& parameters, bool probes,
                      Finish last);
  group::WorkPtr reduce_exactly(const at::Tensor& bucket, const std::vector<at::Tensor>& parameters);
  group::WorkPtr reduce_packed(const at::Tensor& bucket, const std::vector<at::Tensor>& parameters,
                               bool probes, std::vector<Finish>& finishes);
  void count_bytes(std::size_t raw, std::size_t sent);
  double packed_bytes() const;
  double raw_bytes() const;
  Bytes bytes() const;
  std::string describe_bytes() const;
  SideReduce side_reduce();
  Layer& layer_of(const at::Tensor& parameter);

  const std::shared_ptr<Run> run_;
  const Subteam ranks_;
  const int model_;  // its number in the run
  const Wrapping wrapping_;
  std::vector<Layer> layers_;
  codec::Settings usual_;  // as the rules had them when the layers were last set
  std::optional<Subteam> host_;
  std::weak_ptr<std::function<void()>> host_listener_;
  bool has_missed_optimizers_ = false;  // that were announced to an earlier replica, or while apart
  bool hosts_differ_ = false;
  bool is_step_open_ = false;  // in the account
  std::unordered_map<const c10::TensorImpl*, Layer*> by_parameter_;
  std::string rehearsal_;  // its lines for the summary
  // torch would give each future's callback the next stream of its pool, and cache memory for every one.
  std::optional<c10::Stream> finishing_stream_;

  std::int64_t round_ = -1;
  std::int64_t last_bucket_ = std::numeric_limits<std::int64_t>::max();
  std::int64_t step_changes_ = -1;
  std::uint64_t seed_ = 0;
  // Kept until the next round, so that no stream is given their memory while another may still use it.
  std::vector<std::shared_ptr<std::vector<Finish>>> finishes_;
};

}  // namespace cgx::strategy
