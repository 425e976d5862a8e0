#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <memory>
#include <mutex>
#include <vector>

#include "ops/control/monitor.h"
#include "ops/group/callback_pool.h"
#include "ops/group/staging.h"
#include "ops/group/worker.h"

namespace cgx::group {

// Python sees a control::Fault as torch.distributed.DistBackendError. Other errors are returned as they are.
std::exception_ptr as_torch_error(const std::exception_ptr& error);

template <typename Function>
auto with_torch_errors(Function function) {
  try {
    return function();
  } catch (const std::invalid_argument& error) {
    C10_THROW_ERROR(ValueError, error.what());
  } catch (const control::Fault&) {
    std::rethrow_exception(as_torch_error(std::current_exception()));
  }
}

// A collective that the worker will complete.
class QueuedWork final : public c10d::Work {
 public:
  QueuedWork(int rank, c10d::OpType type, const char* title, std::vector<at::Tensor> outputs)
      : Work(rank, type, title), outputs_(std::move(outputs)) {}

  bool wait(std::chrono::milliseconds timeout) override;
  std::vector<at::Tensor> result() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

  // Before the work is handed out.
  void set_place(std::weak_ptr<Worker> worker, std::uint64_t call) {
    worker_ = std::move(worker);
    call_ = call;
  }

  std::uint64_t call() const { return call_; }
  void complete(const std::exception_ptr& error, CallbackPool& callbacks);

 private:
  const std::vector<at::Tensor> outputs_;
  std::weak_ptr<Worker> worker_;
  std::uint64_t call_ = 0;
  std::mutex future_mutex_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;  // made on demand: completing one costs a change of thread
};

// A send or receive of the inner backend's, whose wait the monitor watches.
class PeerWork final : public c10d::Work {
 public:
  PeerWork(c10::intrusive_ptr<c10d::Work> inner, Staging staging, std::shared_ptr<control::Monitor> monitor,
           control::Wait wait, std::optional<control::Transfer> from_any_peer = std::nullopt)
      : Work(monitor->membership().rank, inner->retrieveOpType()),
        inner_(std::move(inner)),
        staging_(std::move(staging)),
        monitor_(std::move(monitor)),
        wait_(std::move(wait)),
        from_any_peer_(std::move(from_any_peer)) {}

  bool wait(std::chrono::milliseconds timeout) override;
  int sourceRank() const override { return inner_->sourceRank(); }
  void abort() override { inner_->abort(); }

 private:
  const c10::intrusive_ptr<c10d::Work> inner_;
  Staging staging_;
  const std::shared_ptr<control::Monitor> monitor_;
  const control::Wait wait_;
  const std::optional<control::Transfer>
      from_any_peer_;  // a receive whose source the monitor has yet to learn
};

}  // namespace cgx::group
