#pragma once

#include "strategy/gradients/replica.h"

namespace cgx::strategy {

// Lets hosts train apart (DiLoCo, Douillard et al. 2023). All hold the same anchor, which is the weights as
// last agreed. Every so many steps they average how far each has moved from it, through the compressed
// all-reduce, and SGD with Nesterov momentum moves the anchor by that. In the mean, a host counts by the work
// that its ranks have done for that change.
//
// A long round is spread out. The parameters are cut into fragments, which take turns. One travels while the
// hosts train on, and arrives when the next one leaves. What it has learnt meanwhile is dropped, and its
// change is scaled up to make good for those steps. To keep that instead was measured, and is no better.
//
// All methods but `state` are collectives.
class OuterOptimizer final : public torch::CustomClassHolder {
 public:
  // CgxStrategy's sync_every, sync_warmup, outer_lr, outer_momentum and outer_on_cpu.
  using Arguments =
      std::tuple<std::int64_t, std::int64_t, std::optional<double>, std::optional<double>, bool>;
  using State = c10::Dict<std::string, at::Tensor>;

  // Under sharding, a replica knows a parameter only by a stand-in for its shard. This has each of those with
  // the shard's values, which FSDP may move from time to time.
  using Shards = std::vector<std::tuple<at::Tensor, at::Tensor>>;

  // `host` has the ranks that still average every step, and `steps` have been taken so far.
  OuterOptimizer(c10::intrusive_ptr<Replica> replica, Subteam host, const Arguments& arguments,
                 std::int64_t steps, const Shards& shards);

  void follow(const Shards& shards);

  std::int64_t steps() const { return steps_; }
  bool is_apart() const { return steps_ >= warmup_; }

  // After each step of the program's optimizer. `work` is the weight of this rank's batches in it, or 0 if it
  // had none. Returns whether the hosts have been in touch.
  bool end_step(double work);

  // Gives all hosts the mean of their weights, and returns whether they differed. The anchor stays and the
  // round goes on, so to look at the model hardly changes its training.
  bool average();

  // The anchors and the momenta, by the parameters' names. There are none before the first step apart.
  std::tuple<State, State> state() const;
  void resume(const State& anchors, const State& momenta);

 private:
  // Parameters of one type and device. Their values lie end to end in each of its flat tensors, so its
  // arithmetic takes a few launches, however many they are.
  struct Bucket {
    std::int64_t fragment = 0;
    std::vector<std::string> names;
    std::vector<at::Tensor> keys;  // by which the replica knows them
    std::vector<at::Tensor> parameters;
    std::int64_t numel = 0;
    at::Tensor anchor;
    at::Tensor momentum;
    // Since all hosts last held the same weights.
    double work = 0;
    std::int64_t steps = 0;

    // The parts of a flat tensor, in the shapes of the parameters.
    std::vector<at::Tensor> views_of(const at::Tensor& flat) const;
    at::Tensor gather() const;
    // Gives the parameters values that all hosts hold.
    void assign(const at::Tensor& flat);
  };

  // A bucket's change on its way to the other hosts.
  struct Parcel {
    Bucket* bucket;
    at::Tensor change{};
    group::WorkPtr reduced{};
    // The ranks' mean work in a step, and what each divided its own by. There is none if all count alike.
    at::Tensor work{};
    group::WorkPtr counted{};
    double unit = 1;
  };

  const at::Tensor& values_of(const at::Tensor& key) const;
  void go_apart();
  void take_anchor();
  Parcel send(Bucket& bucket, bool by_work = true);
  // These wait. The second returns the mean change.
  double mean_work_of(const Parcel& parcel);
  at::Tensor receive(Parcel parcel);
  void apply_travelling();

  const c10::intrusive_ptr<Replica> replica_;
  const Subteam host_;
  const std::int64_t round_;
  const std::int64_t fragments_;
  const std::int64_t warmup_;
  const double rate_;
  const double momentum_;
  const bool is_on_cpu_;

  std::int64_t steps_;
  std::int64_t last_contact_;  // the step
  std::unordered_map<const c10::TensorImpl*, at::Tensor> shards_;
  std::vector<Bucket> buckets_;
  std::vector<Parcel> travelling_;
  bool has_anchor_ = false;
  const std::shared_ptr<std::function<void()>> before_backward_;
  // A power of two near a rank's work in a step, lest a count of tokens overflow half precision.
  std::optional<double> unit_;
};

}  // namespace cgx::strategy
