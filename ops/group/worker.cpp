#include "ops/group/worker.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace cgx::group {

bool Worker::will_write(const Task& later) const {
  const std::scoped_lock lock(mutex_);
  const std::less<> before;
  for (const QueuedTask& entry : queue_) {
    for (const std::span<const std::byte> theirs : entry.task->outputs) {
      for (const std::span<const std::byte> ours : later.outputs) {
        if (before(theirs.data(), ours.data() + ours.size()) &&
            before(ours.data(), theirs.data() + theirs.size())) {
          return true;
        }
      }
    }
  }
  return false;
}

std::uint64_t Worker::submit(control::Call call, std::chrono::milliseconds timeout,
                             std::unique_ptr<Task> task) {
  const bool is_carried = call.fold != nullptr;
  const bool awaits_input = is_carried && will_write(*task);
  if (is_carried && !awaits_input) call.values = task->read_values();
  std::unique_lock lock(mutex_);
  if (stopping_) {
    throw control::Fault("cgx: " + call.text + " was called on a group that has been destroyed",
                         control::FaultKind::kLeft);
  }
  control::Wait wait{call.text, timeout};
  const std::uint64_t number = wait.call = monitor_->announce(std::move(call));
  queue_.push_back({std::move(wait), std::move(task), is_carried, awaits_input});
  lock.unlock();
  submitted_.notify_one();
  return number;
}

// A carried call that overlaps an earlier one's output awaits its input, and so is not agreed yet.
Worker::Task* Worker::upcoming() {
  std::unique_lock lock(mutex_);
  for (std::size_t next = 1; next < queue_.size() && monitor_->is_agreed(queue_[next].wait.call); ++next) {
    QueuedTask& entry = queue_[next];
    if (!entry.is_carried) return entry.task.get();
    lock.unlock();
    run_once(entry);
    lock.lock();
  }
  return nullptr;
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
    execute(entry);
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

void Worker::run_once(QueuedTask& entry) {
  if (std::exchange(entry.has_run, true)) return;
  if (entry.is_carried) entry.task->result = monitor_->take_result(entry.wait.call);
  entry.task->run();
}

void Worker::execute(QueuedTask& entry) {
  const control::Wait& wait = entry.wait;
  Task& task = *entry.task;
  const control::Monitor::Watch watch(*monitor_, wait);
  try {
    if (entry.awaits_input) monitor_->contribute(wait.call, task.read_values());
    monitor_->await_agreement(wait);
    run_once(entry);
  } catch (const std::exception& error) {
    const std::string message = message_of(error);
    monitor_->settle(wait, message);
    if (task.can_fail_cleanly(error)) throw;
    monitor_->raise(wait.text + " failed on every rank: " + message);
    monitor_->throw_if_broken(wait.text);
  }
}

}  // namespace cgx::group
