#include "ops/codec/cuda/driver.cu"  // NOLINT(bugprone-suspicious-include)

cudaStream_t cgx::codec::cuda::current_stream() {
  return &emulation::stream;
}
