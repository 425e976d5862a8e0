#pragma once

// The steps that `combine` is made of on a CPU. Each instruction set supplies one table of them, and every
// table computes the same bits. No pointer here need be aligned beyond its element type.

#include <cfenv>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "ops/codec/scales.h"

namespace cgx::codec {

// The most values that a step handles at once: they stay in the first-level cache between steps.
inline constexpr int kChunk = hadamard::kMaxSize;

// Codes move in whole vectors, so a step may read or overwrite this many bytes after its last code.
inline constexpr int kCodeSlack = 64;

// Where a step puts what it reads or decodes: values[i] = weight * value, or += if `add`.
struct Sum {
  float* values;
  float weight;
  bool add;
};

// Consecutive blocks of one size.
struct HadamardRun {
  int size;  // with padding
  int blocks;
  int bits;
  Dtype dtype;
  std::uint64_t parameter_seed;
  std::int64_t first_block;
  // The address of the plain values that the next chunk will need. Fetching them during this one's arithmetic
  // keeps memory and the processor busy at once.
  std::uintptr_t upcoming;

  std::int64_t stride() const { return hadamard::kHeaderBytes + code_bytes(size, bits); }
  std::uint64_t seed_of(int block) const { return hadamard::block_seed(parameter_seed, first_block + block); }
};

// Consecutive values of one row of a matrix.
struct RowPart {
  std::int64_t count;
  Dtype dtype;
  Direction direction;
  float row_factor;
  const std::uint8_t* column_codes;  // from the first value's on
};

struct Kernels {
  std::string_view name;

  void (*read)(const std::byte* from, Dtype dtype, int count, Sum sum);
  void (*write)(const float* values, int count, Dtype dtype, std::byte* to);
  void (*divide)(float* values, int count, float divisor);
  // An optional short cut for the three above: all of `combine` for plain operands, with every source
  // streaming at once. It stops short of the piece's end, and returns how many values it did.
  std::int64_t (*sum_plain)(const Piece& piece, Dtype dtype, std::span<const Source> sources, float divisor,
                            std::byte* to);

  // These two take whole blocks, from the first header on.
  void (*encode_hadamard)(const float* values, const HadamardRun& run, std::byte* to);
  void (*decode_hadamard)(const std::byte* from, const HadamardRun& run, Sum sum);

  // These take a chunk of one block, whose codes fill code_bytes(count, bits) bytes.
  void (*widen_range)(const float* values, int count, minmax::Range& range);
  void (*encode_minmax)(const float* values, int count, int bits, const minmax::Quantizer& quantizer,
                        std::byte* codes);
  void (*decode_minmax)(const std::byte* codes, int count, int bits, const minmax::BlockHeader& header,
                        Dtype dtype, Sum sum);

  // These two take a row's magnitudes. One returns their sum, and the other adds them to the columns' sums.
  float (*sum_row)(const std::byte* from, Dtype dtype, std::int64_t count);
  void (*add_row)(const std::byte* from, Dtype dtype, std::int64_t count, float reciprocal, float* relative,
                  float* squares);
  void (*rescale)(const std::byte* from, const RowPart& part, std::byte* to);

  // Adds values of one fold to a sketch's sums, as sketch::with_sign says.
  void (*add_signed)(const std::byte* from, Dtype dtype, int count, const std::uint32_t* signs, int fold,
                     float* sums);
};

extern const Kernels kScalarKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
extern const Kernels kNeonKernels;

// The tables that this processor can run, fastest first. The last is the scalar reference.
std::span<const Kernels* const> supported_kernels();

// While it lives, this thread rounds to nearest and keeps subnormals, whatever the caller has chosen (with
// torch.set_flush_denormal, say). Ranks that differed in that would compute different values.
class IeeeMode {
 public:
  IeeeMode() {
    fegetmode(&saved_);
    fesetmode(FE_DFL_MODE);
  }
  ~IeeeMode() { fesetmode(&saved_); }
  IeeeMode(const IeeeMode&) = delete;
  IeeeMode& operator=(const IeeeMode&) = delete;

 private:
  femode_t saved_{};
};

// `combine` with a chosen table, for tests and benchmarks.
void combine_with(const Kernels& kernels, std::span<const Piece> pieces, Dtype dtype,
                  std::span<const Source> sources, float divisor, const Destination& destination);

}  // namespace cgx::codec
