#include "environments/task.h"

#include <utility>

#include "environments/text.h"

namespace cgx::environments {

void Task::Context::log(const std::string& line) {
  const std::lock_guard lock(mutex_);
  lines_.push_back(line);
}

void Task::Context::sleep(Duration duration) {
  std::unique_lock lock(mutex_);
  if (changed_.wait_for(lock, duration, [&] { return abandoned_; })) throw std::runtime_error("abandoned");
}

void Task::Context::fail_after(Duration patience, const std::string& refusal) {
  const std::lock_guard lock(mutex_);
  if (abandoned_) throw std::runtime_error("abandoned");
  limit_ = Clock::now() + patience;
  refusal_ = refusal;
}

Task::Task(std::function<void(Context&)> work)
    : thread_([context = context_, work = std::move(work)] {
        std::exception_ptr error;
        try {
          work(*context);
        } catch (const std::exception&) {
          error = std::current_exception();
        }
        const std::lock_guard lock(context->mutex_);
        context->error_ = std::move(error);
        context->done_ = true;
        context->changed_.notify_all();
      }) {}

Task::~Task() {
  std::unique_lock lock(context_->mutex_);
  context_->abandoned_ = true;
  context_->changed_.notify_all();
  const bool done = context_->changed_.wait_for(lock, Duration(250), [&] { return context_->done_; });
  lock.unlock();
  if (done) {
    thread_.join();
  } else {
    thread_.detach();
  }
}

bool Task::wait(Duration patience) {
  std::unique_lock lock(context_->mutex_);
  if (!context_->changed_.wait_for(lock, patience, [&] { return context_->done_; })) {
    if (Clock::now() > context_->limit_) throw Refusal(context_->refusal_);
    return false;
  }
  if (context_->error_) std::rethrow_exception(context_->error_);
  return true;
}

std::vector<std::string> Task::take_log() {
  const std::lock_guard lock(context_->mutex_);
  return std::exchange(context_->lines_, {});
}

}  // namespace cgx::environments
