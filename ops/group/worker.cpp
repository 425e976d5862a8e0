#include "ops/group/worker.h"

#include <algorithm>
#include <utility>

namespace cgx::group {

std::uint64_t Worker::submit(const control::Call& call, std::chrono::milliseconds timeout,
                             std::unique_ptr<Task> task) {
  std::unique_lock lock(mutex_);
  if (stopping_) {
    throw control::Fault("cgx: " + call.text + " was called on a group that has been destroyed",
                         control::FaultKind::kLeft);
  }
  const std::uint64_t number = monitor_->announce(call);
  queue_.push_back({{call.text, timeout, number}, std::move(task)});
  lock.unlock();
  submitted_.notify_one();
  return number;
}

Worker::Task* Worker::upcoming() const {
  const std::scoped_lock lock(mutex_);
  return queue_.size() > 1 && monitor_->is_agreed(queue_[1].wait.call) ? queue_[1].task.get() : nullptr;
}

void Worker::await(std::uint64_t call) {
  std::unique_lock lock(mutex_);
  const auto is_complete = [&] { return queue_.empty() || queue_.front().wait.call > call; };
  if (is_complete()) return;
  const auto entry =
      std::ranges::lower_bound(queue_, call, {}, [](const QueuedTask& each) { return each.wait.call; });
  const control::Monitor::Blocking blocking(*monitor_, entry->wait);
  if (!running_ && entry == queue_.begin()) run_first(lock);
  completed_.wait(lock, is_complete);
}

void Worker::drain() {
  std::unique_lock lock(mutex_);
  while (!queue_.empty()) {
    const std::uint64_t last = queue_.back().wait.call;
    lock.unlock();
    await(last);
    lock.lock();
  }
}

void Worker::stop() {
  {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(stopping_, true)) return;
  }
  submitted_.notify_one();
  thread_.join();
}

void Worker::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    submitted_.wait(lock, [this] { return queue_.empty() ? stopping_ : !running_; });
    if (queue_.empty()) return;
    run_first(lock);
  }
}

void Worker::run_first(std::unique_lock<std::mutex>& lock) {
  running_ = true;
  QueuedTask& entry = queue_.front();
  lock.unlock();

  std::exception_ptr error;
  try {
    execute(entry.wait, *entry.task);
  } catch (...) {
    error = std::current_exception();
  }
  entry.task->complete(error);

  lock.lock();
  std::unique_ptr<Task> finished = std::move(entry.task);
  queue_.pop_front();
  running_ = false;
  if (stopping_ || !queue_.empty()) submitted_.notify_one();
  lock.unlock();
  completed_.notify_all();
  finished.reset();  // this can need the GIL, which a thread that waits for the lock may hold
  lock.lock();
}

void Worker::execute(const control::Wait& wait, Task& task) {
  const control::Monitor::Watch watch(*monitor_, wait);
  monitor_->await_agreement(wait);
  try {
    task.run();
  } catch (const std::exception& error) {
    const std::string message = message_of(error);
    monitor_->settle(wait, message);
    if (task.can_fail_cleanly(error)) throw;
    monitor_->raise(wait.text + " failed on every rank: " + message);
    monitor_->throw_if_broken(wait.text);
  }
}

}  // namespace cgx::group
