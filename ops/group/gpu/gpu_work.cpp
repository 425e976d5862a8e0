#include "ops/group/gpu/gpu_work.h"

#include "ops/group/wait_observer.h"

#include <c10/core/StreamGuard.h>

#include "ops/group/work.h"

namespace cgx::group {
namespace {

FuturePtr future_on(c10::Device device) {
  return c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{device});
}

}  // namespace

StreamWork::StreamWork(const Operation& operation, StreamEventPtr end, WorkPtr confirmation,
                       std::shared_ptr<control::Monitor> monitor)
    : Work(monitor->membership().rank, operation.type),
      call_(operation.call.text),
      end_(std::move(end)),
      confirmation_(std::move(confirmation)),
      monitor_(std::move(monitor)),
      future_(future_on(end_->device())) {
  // A future marks only the streams of the storages that it is given, and some ranks have no outputs.
  future_->markCompleted(operation.outputs, c10::fmap(operation.tensors(), [](const at::Tensor& tensor) {
                           return tensor.storage().getWeakStorageImpl();
                         }));
}

bool StreamWork::wait(std::chrono::milliseconds timeout) {
  const ObservedWait observed;
  synchronize();
  // The group's end is no fault of a call that was complete by then.
  const bool broken = monitor_->is_broken();
  if (timeout != kNoTimeout || confirmation_->isCompleted()) return confirmation_->wait(timeout);
  if (broken) with_torch_errors([&] { monitor_->throw_if_broken(call_); });
  return true;
}

void StreamWork::synchronize() {
  end_->hold_back(current_stream(end_->device()));
  Work::synchronize();
}

bool StagedWork::wait(std::chrono::milliseconds timeout) {
  inner_->wait(timeout);
  synchronize();
  return true;
}

FuturePtr StagedWork::getFuture() {
  std::call_once(making_future_, [this] {
    future_ = future_on(stream_.device());
    inner_->getFuture()->addCallback([future = future_, stream = stream_](c10::ivalue::Future& inner) {
      if (inner.hasError()) return future->setError(inner.exception_ptr());
      const c10::StreamGuard guard(stream);
      future->markCompleted(inner.value());
    });
  });
  return future_;
}

}  // namespace cgx::group
