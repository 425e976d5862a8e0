#pragma once

#include <torch/custom_class.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "strategy/step/group_team.h"
#include "strategy/timing/instant.h"

namespace cgx::strategy {

// Finds replicas that drift apart, and ranks that train on the same batches. The ranks fold each parameter
// into a short sketch, and compare how far their sketches have moved since the last comparison. So the
// allowance for rounding need not grow with the length of the run.
class DriftCheck final : public torch::CustomClassHolder {
 public:
  // Its name, its values, its learning rate, and whether DDP reduces its gradient.
  using Parameter = std::tuple<std::string, at::Tensor, double, bool>;

  // `processor` describes what takes this rank's optimizer steps. `parameters` are as training begins.
  DriftCheck(Subteam ranks, const std::string& processor, const std::vector<Parameter>& parameters);

  // Whether the step that is under way is followed by a comparison.
  bool is_due() const;
  void see_batch(const std::vector<at::Tensor>& tensors);
  void count_reduction() { ++reductions_; }
  // Returns whether to `start` now.
  bool count_step();

  // A collective that does not wait. `occasion` is as in "in save_checkpoint".
  void start(const std::vector<Parameter>& parameters, const std::string& occasion);
  // Throws on all ranks if the replicas that `start` compared differ. Returns a warning, or "".
  std::string finish();
  bool has_found_drift() const { return has_found_drift_; }

 private:
  struct History {
    at::Tensor compared;  // the sketch at the last comparison, and zero before the first
    at::Tensor seen;      // the same, or the sketch as training began
  };

  struct Comparison {
    std::vector<Parameter> parameters;
    std::int64_t step;
    std::int64_t interval;  // in steps since the last one
    bool has_reduced;       // in that interval
    at::Tensor own;         // see `Column`
    at::Tensor extremes;
    group::WorkPtr work;
    std::optional<HostCopy> on_host{};  // of the extremes, from a GPU
  };

  [[noreturn]] void report(const Comparison& comparison, std::int64_t row, double allowance) const;

  const Subteam ranks_;
  const float processor_;
  std::optional<at::Device> device_;  // none if the check is off
  std::map<std::string, History> histories_;
  at::Tensor batch_;
  std::optional<int> same_batches_ = 0;  // until they have differed
  std::int64_t steps_ = 0;
  std::int64_t compared_step_ = 0;
  std::int64_t reductions_ = 0;  // since the last comparison
  std::optional<Comparison> comparison_;
  bool has_found_drift_ = false;
};

}  // namespace cgx::strategy
