#pragma once

#include "strategy/gradients/replica.h"

namespace cgx::strategy {

// Lets hosts train apart (DiLoCo, Douillard et al. 2023). All hold the same anchor, which is the weights as
// last agreed. Every so many steps they average how far each has moved from it, through the compressed
// all-reduce, and SGD with Nesterov momentum moves the anchor by that.
//
// A long round is spread out. The parameters are cut into fragments, which take turns. One travels while the
// hosts train on, and arrives when the next one leaves. What it has learnt meanwhile is dropped, and its
// change is scaled up to make good for those steps. To keep that instead was measured, and is no better.
//
// All methods but `state` are collectives.
class OuterOptimizer final : public torch::CustomClassHolder {
 public:
  // CgxStrategy's sync_every, sync_warmup, outer_lr, outer_momentum and outer_on_cpu.
  using Arguments = std::tuple<std::int64_t, std::int64_t, double, double, bool>;
  using State = c10::Dict<std::string, at::Tensor>;

  // `host` has the ranks that still average every step, and `steps` have been taken so far.
  OuterOptimizer(c10::intrusive_ptr<Replica> replica, std::shared_ptr<group::Group> host,
                 const Arguments& arguments, std::int64_t steps);

  std::int64_t steps() const { return steps_; }
  bool is_apart() const { return !fragments_.empty(); }

  // After each step of the program's optimizer. Returns whether the hosts have been in touch.
  bool end_step();

  // Gives all hosts the mean of their weights, and returns whether they differed. The anchor stays and the
  // round goes on, so to look at the model hardly changes its training.
  bool average();

  // The anchors and the momenta, by the parameters' names.
  std::tuple<State, State> state() const;
  void resume(const State& anchors, const State& momenta);

 private:
  struct Weights {
    std::string name;
    at::Tensor parameter;
    at::Tensor anchor;
    at::Tensor momentum;
    at::Tensor change{};  // while its fragment travels
  };

  struct Bucket {
    std::vector<Weights> weights;
    std::int64_t bytes = 0;
  };

  void go_apart();
  void send(Bucket& bucket);
  // Waits for all that has been sent, and returns its weights.
  std::vector<Weights*> receive();
  void receive_and_apply();

  const c10::intrusive_ptr<Replica> replica_;
  const std::shared_ptr<group::Group> host_;
  const std::int64_t round_;
  const std::int64_t warmup_;
  const double rate_;
  const double momentum_;
  const bool is_on_cpu_;

  std::int64_t steps_;
  std::int64_t last_contact_;  // the step
  std::vector<std::vector<Bucket>> fragments_;
  std::vector<std::pair<Bucket*, group::WorkPtr>> travelling_;
};

}  // namespace cgx::strategy
