#pragma once

// `combine` on a GPU. This header needs neither torch nor CUDA; the code is in libcgx_cuda.so.

#include <span>

#include "ops/codec/combine.h"

struct CUstream_st;  // what cudaStream_t points to

namespace cgx::codec::cuda {

// Queues codec::combine on `stream` as one kernel, with the same result bit for bit, and returns without
// waiting for the device. The stream and all operands must belong to the current device, and packed pieces
// must start on multiples of 4 bytes. The spans may go as soon as this returns. Throws std::runtime_error.
//
// Plain values move four at a time where a piece starts on a multiple of that size, and singly elsewhere. A
// call with over 160 pieces or 64 sources borrows memory from the stream's pool to describe them; no other
// allocates any.
void combine(std::span<const Piece> pieces, Dtype dtype, std::span<const Source> sources, float divisor,
             const Destination& destination, CUstream_st* stream);

}  // namespace cgx::codec::cuda
