#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <thread>

namespace cgx::transport::mpi {

// When to give up a wait. MPI's own waits spin, and cannot be interrupted.
struct Patience {
  std::chrono::milliseconds timeout;
  std::function<bool()> cancelled = {};

  // Polls until `done()`. If it gives up, the error names `awaited()`.
  template <typename Done, typename Awaited>
  void wait(Done done, Awaited awaited) const {
    using namespace std::chrono_literals;
    const auto began = std::chrono::steady_clock::now();
    while (true) {
      if (cancelled && cancelled()) throw std::runtime_error("the MPI transport was aborted");
      if (done()) return;
      const std::chrono::nanoseconds waited = std::chrono::steady_clock::now() - began;
      if (std::chrono::floor<std::chrono::milliseconds>(waited) >= timeout) {
        std::ostringstream message;
        message << "timed out after " << std::chrono::duration<double>(timeout).count() << " s waiting for "
                << awaited();
        throw std::runtime_error(message.str());
      }
      // Naps of a small part of the time so far add little to the wait, and leave the core to others.
      if (waited < 100us) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(waited / 64, 1ms));
      }
    }
  }
};

}  // namespace cgx::transport::mpi
