#pragma once

// Stands in for as much of CUDA as ops/codec/cuda uses, so that its real source runs on the host under the
// sanitizers.
//
// The 32 threads of a warp are fibers. Each runs alone until its next shuffle, vote or barrier, so a missing
// barrier gives wrong results, and a warp whose threads do not all reach the same one aborts. Work on a
// stream is held back until the stream is synchronised, so whatever it borrowed from the caller is gone by
// then.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ static

struct alignas(8) uint2 {
  unsigned x, y;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct dim3 {
  dim3(unsigned width = 1) : x(width) {}
  unsigned x;
};

extern dim3 threadIdx;
extern dim3 blockIdx;

struct CUstream_st {
  std::vector<std::function<void()>> pending;
  int launches = 0;
  std::map<std::size_t, std::size_t> bytes_by_width;  // that were read with __ldg
};
using cudaStream_t = CUstream_st*;

enum cudaError_t : std::uint8_t {
  cudaSuccess,
  cudaErrorInvalidConfiguration,
  cudaErrorNoKernelImageForDevice,
  cudaErrorNotSupported,
  cudaErrorUnsupportedPtxVersion,
};
enum cudaStreamCaptureStatus : std::uint8_t { cudaStreamCaptureStatusNone };
enum cudaStreamCaptureMode : std::uint8_t { cudaStreamCaptureModeRelaxed };

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  cudaStream_t stream;
};

namespace emulation {

// In the place of torch's current stream.
extern CUstream_st stream;

// What the next launch returns instead of running.
extern cudaError_t next_launch_error;

cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

// Waits for the whole warp, and returns the 32 words that its threads brought.
const unsigned* meet(unsigned mask, unsigned word, int line);

}  // namespace emulation

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);

// The kernels need none of these, which only a GPU can test.
inline cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* /*status*/) {
  return cudaErrorNotSupported;
}
inline cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) {
  return cudaErrorNotSupported;
}
inline cudaError_t cudaDeviceGetPCIBusId(char* /*id*/, int /*size*/, int /*device*/) {
  return cudaErrorNotSupported;
}

template <typename Argument>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Argument),
                               const Argument& argument) {
  return emulation::launch(*config, [kernel, argument] { kernel(argument); });
}

template <typename Word>
Word __ldg(const Word* from) {
  emulation::stream.bytes_by_width[sizeof(Word)] += sizeof(Word);
  return *from;
}

inline unsigned __float_as_uint(float value) {
  return std::bit_cast<unsigned>(value);
}

inline float __uint_as_float(unsigned word) {
  return std::bit_cast<float>(word);
}

inline int __ffs(int word) {
  return __builtin_ffs(word);
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return static_cast<unsigned>((std::uint64_t{high} << 32 | low) >> (shift % 32));
}

inline void __syncwarp(int line = __builtin_LINE()) {
  emulation::meet(0xffffffff, 0, line);
}

inline int __any_sync(unsigned mask, bool condition, int line = __builtin_LINE()) {
  const unsigned* words = emulation::meet(mask, condition ? 1 : 0, line);
  unsigned any = 0;
  for (int lane = 0; lane < 32; ++lane) any |= words[lane];
  return static_cast<int>(any);
}

template <typename Word>
Word __shfl_sync(unsigned mask, Word word, int source, int width, int line = __builtin_LINE()) {
  const unsigned first = threadIdx.x % 32 / width * width;
  return std::bit_cast<Word>(
      emulation::meet(mask, std::bit_cast<unsigned>(word), line)[first + source % width]);
}

template <typename Word>
Word __shfl_xor_sync(unsigned mask, Word word, int stride, int line = __builtin_LINE()) {
  const unsigned source = (threadIdx.x % 32) ^ stride;
  return std::bit_cast<Word>(emulation::meet(mask, std::bit_cast<unsigned>(word), line)[source]);
}
