#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "ops/backend/engine.h"

namespace cgx::backend {

// The calls between torch's startCoalescing and endCoalescing, as one work.
class BatchWork final : public c10d::Work {
 public:
  explicit BatchWork(int rank) : Work(rank, c10d::OpType::COALESCED) {}

  void start(std::vector<WorkPtr> parts) { parts_ = std::move(parts); }

  bool wait(std::chrono::milliseconds timeout) override {
    TORCH_CHECK(parts_, "these calls have not started; wait for them after the end of their batch");
    for (const WorkPtr& part : *parts_) part->wait(timeout);
    return true;
  }

  bool isCompleted() override {
    return parts_ && std::ranges::all_of(*parts_, [](const WorkPtr& part) { return part->isCompleted(); });
  }

 private:
  std::optional<std::vector<WorkPtr>> parts_;
};

}  // namespace cgx::backend
