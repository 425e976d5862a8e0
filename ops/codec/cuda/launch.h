#pragma once

// The kernels of driver.h on any stream. Each call returns without waiting for the device, and its arguments
// may go at once.

#include <cuda_runtime.h>

#include "ops/codec/cuda/driver.h"

namespace cgx::codec::cuda {

void combine(std::span<const Piece> pieces, Dtype dtype, std::span<const Source> sources, float divisor,
             const Destination& destination, cudaStream_t stream);
void scale(const Scaling& scaling, cudaStream_t stream);

// Throws std::runtime_error for any error, saying that lightning-cgx could not do `action`.
void check(cudaError_t error, const char* action);

}  // namespace cgx::codec::cuda
