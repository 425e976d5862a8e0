#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace cgx::codec::cuda {

inline void check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  std::string message = std::string("lightning-cgx could not ") + action + ": " + cudaGetErrorString(error);
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorUnsupportedPtxVersion) {
    message += ". Rebuild it with this GPU's compute capability in TORCH_CUDA_ARCH_LIST";
  }
  throw std::runtime_error(message);
}

}  // namespace cgx::codec::cuda
