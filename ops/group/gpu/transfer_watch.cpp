#include "ops/group/gpu/transfer_watch.h"

#include <c10/core/DeviceGuard.h>

#include "base/text.h"
#include "ops/group/gpu/kernel.h"

namespace cgx::group {

void TransferWatch::add(Batch batch) {
  const std::scoped_lock lock(mutex_);
  if (finishing_) return;
  added_.push_back(std::move(batch));
  if (!thread_.joinable()) thread_ = std::thread(&TransferWatch::serve, this);
  changed_.notify_one();
}

void TransferWatch::finish() {
  std::unique_lock lock(mutex_);
  finishing_ = true;
  lock.unlock();
  changed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void TransferWatch::serve() {
  std::list<Batch> pending;
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return finishing_ || !added_.empty() || !pending.empty(); });
    pending.splice(pending.end(), added_);
    if (pending.empty()) return;
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    try {
      const c10::DeviceGuard guard(device_);
      driver_for(device_.type()).beside_captures([&] {
        std::erase_if(pending, [this](const Batch& batch) { return has_ended(batch); });
      });
    } catch (const std::exception& error) {
      monitor_.raise(message_of(error));
      pending.clear();
    }
  }
}

bool TransferWatch::has_ended(const Batch& batch) const {
  if (monitor_.is_broken()) return true;
  try {
    nccl_.check();
    if (!batch.work->isCompleted()) return false;
    if (const std::exception_ptr error = batch.work->exception()) std::rethrow_exception(error);
  } catch (const std::exception& error) {
    monitor_.settle(batch.first, message_of(error));
  }
  return true;
}

}  // namespace cgx::group
