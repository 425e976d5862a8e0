#include "ops/control/interrupts.h"

#include <atomic>
#include <csignal>

namespace cgx::control {
namespace {

std::atomic<unsigned> interrupts = 0;
std::atomic<void (*)(int)> next_handler = nullptr;

void on_interrupt(int signal) {
  ++interrupts;
  next_handler.load()(signal);
}

}  // namespace

void count_interrupts() {
  struct sigaction action {};
  sigaction(SIGINT, nullptr, &action);
  const auto handler = action.sa_handler;
  if ((action.sa_flags & SA_SIGINFO) != 0 || handler == SIG_DFL || handler == SIG_IGN) return;
  // Another handler may have been put in front of ours, and the two would then call each other for ever.
  if (next_handler != nullptr && handler != next_handler) return;
  next_handler = handler;
  action.sa_handler = on_interrupt;
  sigaction(SIGINT, &action, nullptr);
}

unsigned interrupt_count() {
  return interrupts;
}

}  // namespace cgx::control
