#include "ops/codec/kernels.h"

#include <array>

namespace cgx::codec {

std::span<const Kernels* const> supported_kernels() {
#if defined(__x86_64__)
  static constexpr std::array kTables = {&kAvx512Kernels, &kAvx2Kernels, &kScalarKernels};
  // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return std::span(kTables).last(1);
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl")) {
    return std::span(kTables).last(2);
  }
#elif defined(__aarch64__)
  static constexpr std::array kTables = {&kNeonKernels, &kScalarKernels};
#else
  static constexpr std::array kTables = {&kScalarKernels};
#endif
  return kTables;
}

}  // namespace cgx::codec
