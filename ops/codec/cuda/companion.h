#pragma once

// The core library's way into libcgx_cuda.so, which lies beside it and is loaded by the first CUDA tensor.

#include "ops/codec/combine.h"

namespace cgx::codec::cuda {

// The address of an extern "C" name in the companion. Throws std::runtime_error, with the cause and the way
// to rebuild, if the companion was not built or does not load.
void* companion_symbol(const char* name);

}  // namespace cgx::codec::cuda

// In the companion: cuda::combine on torch's current stream of the current device.
extern "C" void cgx_cuda_combine(std::span<const cgx::codec::Piece> pieces, cgx::codec::Dtype dtype,
                                 std::span<const cgx::codec::Source> sources, float divisor,
                                 const cgx::codec::Destination& destination);
