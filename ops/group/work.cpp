#include "ops/group/work.h"

#include "ops/group/wait_observer.h"

namespace cgx::group {
namespace {

void complete_future(c10::ivalue::Future& future, const std::vector<at::Tensor>& outputs,
                     const std::exception_ptr& error) {
  if (error) {
    future.setError(error);
  } else {
    future.markCompleted(outputs);
  }
}

}  // namespace

std::exception_ptr as_torch_error(const std::exception_ptr& error) {
  try {
    if (error) std::rethrow_exception(error);
  } catch (const control::Fault& fault) {
    // With no C++ stack trace: it would be the monitor's, and would bury the message.
    return std::make_exception_ptr(c10::DistBackendError(fault.what()));
  } catch (...) {
    return error;
  }
  return nullptr;
}

bool QueuedWork::wait(std::chrono::milliseconds timeout) {
  const ObservedWait observed;
  if (const std::shared_ptr<Worker> worker = worker_.lock(); worker && timeout == kNoTimeout)
    worker->await(call_);
  Work::wait(timeout);
  std::unique_lock lock(future_mutex_);
  const c10::intrusive_ptr<c10::ivalue::Future> future = future_;
  lock.unlock();
  if (future) future->wait();
  return true;
}

std::vector<at::Tensor> QueuedWork::result() {
  TORCH_CHECK(isCompleted(), "call wait() before result()");
  return outputs_;
}

c10::intrusive_ptr<c10::ivalue::Future> QueuedWork::getFuture() {
  const std::scoped_lock lock(future_mutex_);
  if (!future_) {
    future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    if (isCompleted()) complete_future(*future_, outputs_, exception());
  }
  return future_;
}

void QueuedWork::complete(const std::exception_ptr& error, CallbackPool& callbacks) {
  const std::exception_ptr torch_error = as_torch_error(error);
  std::unique_lock lock(future_mutex_);
  finish(torch_error);
  const c10::intrusive_ptr<c10::ivalue::Future> future = future_;
  lock.unlock();
  if (!future) return;
  callbacks.run(
      [future, outputs = outputs_, torch_error] { complete_future(*future, outputs, torch_error); });
}

bool PeerWork::wait(std::chrono::milliseconds timeout) {
  if (isCompleted()) return Work::wait(timeout);
  try {
    control::Wait wait = wait_;
    wait.interrupts = control::interrupt_count();
    if (timeout != kNoTimeout) wait.timeout = timeout;
    // Closing Gloo's connections does not end a receive from any peer, which belongs to none of them.
    const control::Monitor::Watch watch(*monitor_, wait, [this] { inner_->abort(); });
    bool aborted = false;
    try {
      // Gloo's send and receive keep the timeout that their backend was made with.
      aborted = !inner_->wait(control::kNeverTimesOut);
    } catch (const std::exception& error) {
      monitor_->settle(wait, message_of(error));
    }
    if (aborted) {
      monitor_->throw_if_broken(wait.text);
      return false;
    }
    if (from_any_peer_) monitor_->record_source(*from_any_peer_, inner_->sourceRank());
    const at::NoGradGuard no_grad;
    staging_.finish();
  } catch (const std::exception&) {
    finishAndThrow(as_torch_error(std::current_exception()));
  }
  finish();
  return true;
}

}  // namespace cgx::group
