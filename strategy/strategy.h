#pragma once

#include <torch/custom_class.h>

#include "strategy/gradients/replica.h"

namespace cgx::strategy {

// Holds a run's settings and statistics, and makes a Replica of each model.
class Strategy final : public torch::CustomClassHolder {
 public:
  // CgxStrategy's, in order, with `layers` as its keys and its values, and last whether `bits` is "auto".
  using Arguments =
      std::tuple<std::optional<std::int64_t>, std::string, std::optional<std::int64_t>, std::int64_t,
                 std::vector<std::string>, std::vector<std::int64_t>, std::string, bool>;
  // A parameter's name, the parameter, and its module. A tied parameter has several uses.
  using Use = std::tuple<std::string, at::Tensor, std::string>;
  // A rank's number, host and seconds a step for data, compute, the link and the others.
  using RankRow = std::tuple<std::int64_t, std::string, double, double, double, double>;
  // A parameter's name, bits and error.
  using ParameterRow = std::tuple<std::string, std::int64_t, std::optional<double>>;

  explicit Strategy(Arguments arguments);

  const Arguments& arguments() const { return arguments_; }

  // Forgets the models, the step and the statistics.
  void restart();

  // For the summary and the advice. Call it before `bind`.
  void note_options(const GivenOptions& given) { first_.given = run_->given = given; }

  // The gradients are averaged over `ranks`. The rest is as for Replica's constructor.
  c10::intrusive_ptr<Replica> bind(const Subteam& ranks, const Subteam& timed, const std::vector<Use>& uses,
                                   const Wrapping& wrapping, const Replica* earlier);
  void check_patterns() const;

  // The Trainer says which step it is at, before each batch. Fabric counts none, and says when one is over.
  void follow_step(std::int64_t step);
  void end_step() { begin_step(run_->step + 1); }
  void ignore_steps() { run_->ignores_steps = true; }
  std::int64_t step() const { return run_->step; }

  // Refuses a checkpoint's entry that it cannot read.
  void resume(std::int64_t version, std::optional<std::int64_t> step);

  // What bits="auto" has chosen, with a step's seconds on the link then.
  std::optional<std::tuple<std::int64_t, double>> choice() const;
  void resume_choice(std::int64_t bits, double link_seconds);

  // Takes an Account::Activity, and returns the one before.
  std::int64_t turn_to(std::int64_t activity);
  double take_pace(std::int64_t samples) { return run_->account ? run_->account->take_pace(samples) : 0; }

  // What the user should hear of during the run.
  std::vector<std::string> take_notices();
  // Nothing, unless the Trainer logs its own metrics at this step of its loggers.
  Statistics::Metrics metrics(std::int64_t step, std::int64_t log_every_n_steps, bool is_stopping);
  std::vector<RankRow> ranks() const;
  // The steps, the raw and the sent bytes, and the parameters.
  std::tuple<std::int64_t, std::int64_t, std::int64_t, std::vector<ParameterRow>> stats() const;

 private:
  void begin_step(std::int64_t step);

  const Arguments arguments_;
  Run first_;
  std::shared_ptr<Run> run_;
};

}  // namespace cgx::strategy
