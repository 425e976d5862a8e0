#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "ops/c10d/versions.h"
#include "ops/control/monitor.h"
#include "ops/group/gpu/stream_event.h"
#include "ops/group/operation.h"

namespace cgx::group {

using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

// A collective that has been queued on a stream. As with torch's NCCL backend, `wait` holds back the current
// stream and not the host, unless it is given a timeout; and the future is complete from the start, and holds
// back the streams that use it.
class StreamWork final : public c10d::Work {
 public:
  // With the stream of the collective current. `confirmation` completes when the host has seen `end` reached.
  StreamWork(const Operation& operation, StreamEventPtr end, WorkPtr confirmation,
             std::shared_ptr<control::Monitor> monitor);

  bool wait(std::chrono::milliseconds timeout) override;
  void synchronize() override;
  void blockCurrentStream() CGX_OVERRIDE_FROM_2_9 { synchronize(); }
  bool isCompleted() override { return confirmation_->isCompleted() || end_->is_reached(); }
  bool isSuccess() const override { return confirmation_->isSuccess(); }
  std::exception_ptr exception() const override { return confirmation_->exception(); }
  std::vector<at::Tensor> result() override { return future_->value().toTensorVector(); }
  FuturePtr getFuture() override { return future_; }

 private:
  const std::string call_;
  const StreamEventPtr end_;
  const WorkPtr confirmation_;
  const std::shared_ptr<control::Monitor> monitor_;
  const FuturePtr future_;
};

// A collective that the worker runs to its end on the GPU. This adds a future that knows of streams, for the
// sake of its callbacks' kernels.
class StagedWork final : public c10d::Work {
 public:
  StagedWork(int rank, WorkPtr inner, c10::Stream stream)
      : Work(rank, inner->retrieveOpType()), inner_(std::move(inner)), stream_(stream) {}

  bool wait(std::chrono::milliseconds timeout) override;
  bool isCompleted() override { return inner_->isCompleted(); }
  bool isSuccess() const override { return inner_->isSuccess(); }
  std::exception_ptr exception() const override { return inner_->exception(); }
  std::vector<at::Tensor> result() override { return inner_->result(); }
  FuturePtr getFuture() override;

 private:
  const WorkPtr inner_;
  const c10::Stream stream_;
  std::once_flag making_future_;
  FuturePtr future_;
};

}  // namespace cgx::group
