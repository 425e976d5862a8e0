#include "base/thread.h"

#include <condition_variable>
#include <exception>
#include <mutex>
#include <stdexcept>
#include <utility>

namespace cgx {

struct AbandonableThread::Mailbox {
  static constexpr std::chrono::seconds kTimeToReturn{1};

  void serve() {
    std::unique_lock lock(mutex);
    while (true) {
      changed.wait(lock, [&] { return busy || closed; });
      if (!busy) return;
      lock.unlock();
      try {
        job();
      } catch (...) {
        error = std::current_exception();
      }
      lock.lock();
      busy = false;
      changed.notify_all();
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::function<void()> job;  // this and `error` are the thread's while it is busy
  std::exception_ptr error;
  bool busy = false;
  bool closed = false;
};

AbandonableThread::AbandonableThread() : mailbox_(std::make_shared<Mailbox>()) {}

AbandonableThread::~AbandonableThread() {
  abort();
  if (!thread_.joinable()) return;
  std::unique_lock lock(mailbox_->mutex);
  if (!mailbox_->changed.wait_for(lock, Mailbox::kTimeToReturn, [&] { return !mailbox_->busy; })) {
    thread_.detach();
    return;
  }
  lock.unlock();
  thread_.join();
}

void AbandonableThread::start(std::function<void()> job) {
  const std::scoped_lock lock(mailbox_->mutex);
  if (mailbox_->closed) throw std::runtime_error("the call was aborted");
  if (!thread_.joinable()) thread_ = std::thread(&Mailbox::serve, mailbox_);
  mailbox_->job = std::move(job);
  mailbox_->error = nullptr;
  mailbox_->busy = true;
  mailbox_->changed.notify_all();
}

bool AbandonableThread::wait(std::chrono::milliseconds timeout) const {
  std::unique_lock lock(mailbox_->mutex);
  if (!mailbox_->changed.wait_for(lock, timeout, [&] { return !mailbox_->busy; })) return false;
  if (mailbox_->error) std::rethrow_exception(mailbox_->error);
  return true;
}

void AbandonableThread::run(std::function<void()> job) {
  start(std::move(job));
  std::unique_lock lock(mailbox_->mutex);
  mailbox_->changed.wait(lock, [&] { return !mailbox_->busy || mailbox_->closed; });
  if (!mailbox_->changed.wait_for(lock, Mailbox::kTimeToReturn, [&] { return !mailbox_->busy; })) {
    thread_.detach();
    throw std::runtime_error("the call was aborted");
  }
  job =
      std::exchange(mailbox_->job, nullptr);  // destroying it can need the GIL, so that waits for the unlock
  if (mailbox_->error) std::rethrow_exception(std::exchange(mailbox_->error, nullptr));
}

void AbandonableThread::abort() {
  const std::scoped_lock lock(mailbox_->mutex);
  mailbox_->closed = true;
  mailbox_->changed.notify_all();
}

}  // namespace cgx
