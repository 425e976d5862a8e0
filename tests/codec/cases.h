#pragma once

// Calls of `combine` that between them reach every path of a kernel, for comparing it with the reference.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "ops/codec/scales.h"

namespace cgx::codec::testing {

using Combine =
    std::function<void(std::span<const Piece> pieces, Dtype dtype, std::span<const Source> sources,
                       float divisor, const Destination& destination)>;

struct Case {
  Dtype dtype = Dtype::kFloat32;
  std::vector<Piece> pieces;  // settings and lengths; the rest is filled in
  std::vector<Form> sources;
  Form destination = Form::kPacked;
  float weight = 1;
  float divisor = 1;
  bool in_place = false;  // the destination is the first source
  bool garbage = false;   // packed sources are random bytes
  std::uint64_t seed = 0;
  int columns = 0;  // if any, each compressed piece is part of a matrix so wide, with scales
};

// Every codec, width and dtype as encoder, decoder and fused sum, with ragged lengths.
std::vector<Case> every_width_and_dtype();
// Every size of hadamard block and of its short last block, and odd sizes of minmax block.
std::vector<Case> every_block_size();
// Every use of a tensor with scales, on rows that are shorter and longer than a block, and of any alignment.
std::vector<Case> every_use_of_scales();
// Seeded mixtures of pieces, forms, weights and divisors.
std::vector<Case> random_cases(int count);

// Runs the case with `candidate` and with the scalar reference, in buffers of exactly the right size, on
// blocks that are dense, sparse, zero, constant, tiny, huge and non-finite. Returns "" if they agree.
std::string compare_with_reference(const Case& test, const Combine& candidate);

using Measure = std::function<void(std::span<const Matrix> matrices, Dtype dtype)>;

// Has the candidate and the scalar reference measure matrices of many shapes, with rows of the kinds above.
// Returns "" if they agree.
std::string compare_scales_with_reference(const Measure& measure);
std::string compare_scales_with_reference(const Kernels& kernels);

}  // namespace cgx::codec::testing
