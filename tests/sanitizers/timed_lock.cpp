// GCC 12's ThreadSanitizer does not know the call with which std::timed_mutex waits, and so misses the lock.
// This one takes its place in our libraries, and uses a call that the sanitizer knows.

#include <pthread.h>

#include <cerrno>
#include <chrono>
#include <ctime>
#include <thread>
#include <tuple>

extern "C" int pthread_mutex_clocklock(pthread_mutex_t* mutex, clockid_t clock,
                                       const timespec* end) noexcept {
  while (pthread_mutex_trylock(mutex) != 0) {
    timespec now{};
    clock_gettime(clock, &now);
    if (std::tie(now.tv_sec, now.tv_nsec) >= std::tie(end->tv_sec, end->tv_nsec)) return ETIMEDOUT;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return 0;
}
