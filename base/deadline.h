#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

namespace cgx {

using Clock = std::chrono::steady_clock;
using Duration = std::chrono::milliseconds;

// A timeout that has begun to run. Duration::max() never passes.
class Deadline {
 public:
  explicit Deadline(Duration timeout) : timeout_(timeout) {}

  Duration timeout() const { return timeout_; }
  Duration elapsed() const { return std::chrono::floor<Duration>(Clock::now() - start_); }
  Duration left() const { return std::max(timeout_ - elapsed(), Duration(0)); }
  bool has_passed() const { return elapsed() >= timeout_; }

 private:
  Duration timeout_;
  Clock::time_point start_ = Clock::now();
};

// The pause between two polls is a fraction of the wait so far. So it adds little to a short wait, and a long
// one costs little. The defaults suit a store.
struct Backoff {
  int divisor = 4;
  std::chrono::nanoseconds shortest = Duration(1);
  std::chrono::nanoseconds longest = Duration(100);
};

// Calls `is_done` until it returns true. Returns false if the deadline passes first.
template <typename Condition>
bool poll_until(const Deadline& deadline, const Condition& is_done, const Backoff& backoff = {}) {
  const Clock::time_point start = Clock::now();
  while (!is_done()) {
    if (deadline.has_passed()) return false;
    const auto pause =
        std::clamp((Clock::now() - start) / backoff.divisor, backoff.shortest, backoff.longest);
    if (pause < std::chrono::nanoseconds(1500)) {
      std::this_thread::yield();  // the shortest sleep is far longer
    } else {
      std::this_thread::sleep_for(pause);
    }
  }
  return true;
}

// Paces the lines that report a long wait: the intervals double, up to a minute.
class Reminder {
 public:
  explicit Reminder(Duration first_interval) : next_(first_interval) {}

  bool is_due() {
    if (!next_.has_passed()) return false;
    next_ = Deadline(std::min<Duration>(next_.timeout() * 2, std::chrono::minutes(1)));
    return true;
  }

 private:
  Deadline next_;
};

}  // namespace cgx
