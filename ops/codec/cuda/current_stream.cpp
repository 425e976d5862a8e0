#include <c10/cuda/CUDAStream.h>

#include "ops/codec/cuda/combine.h"
#include "ops/codec/cuda/companion.h"

void cgx_cuda_combine(std::span<const cgx::codec::Piece> pieces, cgx::codec::Dtype dtype,
                      std::span<const cgx::codec::Source> sources, float divisor,
                      const cgx::codec::Destination& destination) {
  cgx::codec::cuda::combine(pieces, dtype, sources, divisor, destination, c10::cuda::getCurrentCUDAStream());
}
