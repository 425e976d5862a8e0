// Apart from driver.cu, so that nvcc need not parse torch's headers, and the tests can put in their own.

#include <c10/cuda/CUDAStream.h>

namespace cgx::codec::cuda {

cudaStream_t current_stream() {
  return c10::cuda::getCurrentCUDAStream();
}

}  // namespace cgx::codec::cuda
