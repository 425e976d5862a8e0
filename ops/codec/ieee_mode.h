#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace cgx::codec {

// While it lives, this thread rounds to nearest and keeps subnormals, whatever the caller has chosen (with
// torch.set_flush_denormal, say). Ranks that differed in that would decode the same bytes to different
// values.
class IeeeMode {
 public:
  IeeeMode() : saved_(get()) {
    if ((saved_ & kDeviations) != 0) set(saved_ & ~kDeviations);
  }
  ~IeeeMode() {
    if ((saved_ & kDeviations) != 0) set(saved_);
  }
  IeeeMode(const IeeeMode&) = delete;
  IeeeMode& operator=(const IeeeMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kDeviations = 0xe040;  // MXCSR: FTZ, the rounding mode and DAZ
  static std::uint64_t get() {
    return _mm_getcsr();
  }
  static void set(std::uint64_t mode) {
    _mm_setcsr(static_cast<unsigned>(mode));
  }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kDeviations = 0x1c00000;  // FPCR: FZ and the rounding mode
  static std::uint64_t get() {
    std::uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(std::uint64_t mode) {
    asm volatile("msr fpcr, %0" : : "r"(mode) : "memory");
  }
#else
  // torch cannot change the mode on other processors.
  static constexpr std::uint64_t kDeviations = 0;
  static std::uint64_t get() {
    return 0;
  }
  static void set(std::uint64_t /*mode*/) {}
#endif

  std::uint64_t saved_;
};

}  // namespace cgx::codec
