#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "ops/group/engine.h"

namespace cgx::group {

// The calls between torch's startCoalescing and endCoalescing, as one work.
class BatchWork final : public c10d::Work {
 public:
  explicit BatchWork(int rank) : Work(rank, c10d::OpType::COALESCED) {}

  void start(std::vector<WorkPtr> parts) {
    parts_ = std::move(parts);
    started_ = true;
  }

  bool wait(std::chrono::milliseconds timeout) override {
    TORCH_CHECK(started_, "these calls have not started; wait for them after the end of their batch");
    for (const WorkPtr& part : parts_) part->wait(timeout);
    return true;
  }

  bool isCompleted() override {
    return started_ && std::ranges::all_of(parts_, [](const WorkPtr& part) { return part->isCompleted(); });
  }

 private:
  std::vector<WorkPtr> parts_;
  std::atomic<bool> started_ = false;
};

}  // namespace cgx::group
