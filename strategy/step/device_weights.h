#pragma once

#include <torch/custom_class.h>

#include <deque>

#include "strategy/step/weights.h"
#include "strategy/timing/instant.h"

namespace cgx::strategy {

// Refuses a wrong batch weight that is on a GPU, once the host can read it without waiting.
class DeviceWeights final : public torch::CustomClassHolder {
 public:
  void add(const at::Tensor& weight) {
    check(false);
    unchecked_.emplace_back(weight);
  }

  void check(bool waits) {
    while (!unchecked_.empty() && (waits || unchecked_.front().has_arrived())) {
      const auto weight = unchecked_.front().wait().item<double>();
      unchecked_.pop_front();
      check_weight(weight);
    }
  }

 private:
  std::deque<HostCopy> unchecked_;
};

}  // namespace cgx::strategy
