#pragma once

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>
#include <vector>

#include "ops/group/operation.h"

namespace cgx::group {

// The calls between torch's startCoalescing and endCoalescing, as one work.
class BatchWork final : public c10d::Work {
 public:
  explicit BatchWork(int rank) : Work(rank, c10d::OpType::COALESCED) {}

  // After an exception torch never ends a batch, and all later calls join it. So finished ones are let go.
  void add(WorkPtr part) {
    std::list<WorkPtr> finished;  // destroyed after the lock is released, as that can need the GIL
    const std::scoped_lock lock(mutex_);
    if (ended_) return;  // by another thread, just now
    for (auto each = parts_.begin(); each != parts_.end();) {
      const auto next = std::next(each);
      if ((*each)->isCompleted()) finished.splice(finished.end(), parts_, each);
      each = next;
    }
    for (const WorkPtr& work : finished) exception_ = exception_ ? exception_ : work->exception();
    parts_.push_back(std::move(part));
  }

  // A GPU's sends and receives start together, at the end.
  void defer(Operation transfer) {
    const std::scoped_lock lock(mutex_);
    transfers_.push_back(std::move(transfer));
  }

  void end(const std::function<std::vector<WorkPtr>(const std::vector<Operation>&)>& start_transfers) {
    std::unique_lock lock(mutex_);
    const std::vector<Operation> transfers = std::exchange(transfers_, {});
    lock.unlock();
    const std::vector<WorkPtr> started =
        transfers.empty() ? std::vector<WorkPtr>() : start_transfers(transfers);
    const std::scoped_lock again(mutex_);
    parts_.insert(parts_.end(), started.begin(), started.end());
    ended_ = true;
  }

  bool wait(std::chrono::milliseconds timeout) override {
    TORCH_CHECK(ended_, "these calls have not started; wait for them after the end of their batch");
    if (exception_) std::rethrow_exception(exception_);
    for (const WorkPtr& part : parts_) part->wait(timeout);
    return true;
  }

  bool isCompleted() override {
    return ended_ && std::ranges::all_of(parts_, [](const WorkPtr& part) { return part->isCompleted(); });
  }

 private:
  std::list<WorkPtr> parts_;
  std::vector<Operation> transfers_;
  std::atomic<bool> ended_ = false;
};

}  // namespace cgx::group
