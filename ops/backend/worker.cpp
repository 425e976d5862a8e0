#include "ops/backend/worker.h"

namespace cgx::backend {

std::string message_of(const std::exception& error) {
  const std::string_view text = error.what();
  return std::string(text.substr(0, text.find("\nException raised from")));
}

void Worker::submit(const control::Call& call, std::chrono::milliseconds timeout,
                    std::unique_ptr<Task> task) {
  {
    const std::scoped_lock lock(mutex_);
    if (stopping_)
      throw control::Fault("cgx: " + call.text + " was called on a group that has been destroyed");
    control::Wait wait{call.text, timeout, monitor_.announce(call)};
    queue_.push_back({std::move(wait), std::move(task)});
  }
  submitted_.notify_one();
}

Worker::Task* Worker::upcoming() const {
  const std::scoped_lock lock(mutex_);
  return queue_.size() > 1 && monitor_.is_agreed(queue_[1].wait.call) ? queue_[1].task.get() : nullptr;
}

void Worker::drain() {
  std::unique_lock lock(mutex_);
  drained_.wait(lock, [this] { return queue_.empty(); });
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
  while (true) {
    std::unique_lock lock(mutex_);
    submitted_.wait(lock, [this] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    Entry& entry = queue_.front();
    lock.unlock();

    std::exception_ptr error;
    try {
      execute(entry.wait, *entry.task);
    } catch (...) {
      error = std::current_exception();
    }
    entry.task->complete(error);

    lock.lock();
    // Destroying a task can need the GIL, which a thread that waits for the lock may hold.
    const std::unique_ptr<Task> finished = std::move(entry.task);
    queue_.pop_front();
    lock.unlock();
    drained_.notify_all();
  }
}

void Worker::execute(const control::Wait& wait, Task& task) {
  const control::Monitor::Watch watch(monitor_, wait);
  monitor_.await_agreement(wait);
  try {
    task.run();
  } catch (const std::exception& error) {
    const std::string message = message_of(error);
    monitor_.settle(wait, message);
    if (task.can_fail_cleanly()) throw;
    monitor_.raise(message);
    monitor_.throw_if_broken(wait.text);
  }
}

}  // namespace cgx::backend
