#include "ops/group/callback_pool.h"

#include <utility>

namespace cgx::group {

void CallbackPool::run(std::function<void()> job) {
  {
    const std::scoped_lock lock(mutex_);
    jobs_.push_back(std::move(job));
    if (busy_ + jobs_.size() > serving_ && serving_ < kMostThreads) {
      threads_.emplace_back(&CallbackPool::serve, this);
      ++serving_;
    }
  }
  changed_.notify_one();
}

void CallbackPool::stop() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
  while (!threads_.empty()) {
    std::vector<std::thread> threads = std::exchange(threads_, {});
    lock.unlock();
    for (std::thread& thread : threads) thread.join();
    lock.lock();
  }
}

void CallbackPool::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return stopping_ || !jobs_.empty(); });
    if (jobs_.empty()) break;
    std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    ++busy_;
    lock.unlock();
    std::exchange(job, nullptr)();
    lock.lock();
    --busy_;
  }
  --serving_;
}

}  // namespace cgx::group
