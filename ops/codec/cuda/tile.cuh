#pragma once

// `combine` for one tile. Codec, width and dtype are data, and the same for a whole warp: there is one
// kernel.

#include "ops/codec/cuda/codecs.cuh"
#include "ops/codec/cuda/rescale.cuh"

namespace cgx::codec::cuda {

class TileCombiner {
 public:
  // `tile` counts from the piece's first.
  CGX_DEVICE TileCombiner(const Job& job, const TiledPiece& tiling, int tile, bool is_last)
      : job_(job), tiling_(tiling) {
    const Piece piece = tiling.piece();
    const int thread = static_cast<int>(threadIdx.x % kWarpSize);
    int group_size = tiling.group_size;
    block_ = (std::int64_t{tile} * kWarpSize + thread) >> (__ffs(group_size) - 1);
    std::int64_t left = piece.numel - block_ * tiling.block_size;

    if (tiling.short_group_size > 0) {
      if (is_last) {
        block_ = piece.numel / tiling.block_size;
        left = piece.numel - block_ * tiling.block_size;
        group_size = tiling.short_group_size;
        if (thread >= group_size) left = 0;
      } else if (left < tiling.block_size) {
        left = 0;
      }
    }
    if (left <= 0) block_ = 0;
    count_ = left <= 0 ? 0 : left < tiling.block_size ? static_cast<int>(left) : tiling.block_size;
    first_value_ = block_ * tiling.block_size;
    block_stride_ =
        static_cast<int>(tiling.header_bytes + code_bytes(tiling.block_size, piece.settings.bits));
    part_ = {{group_size, thread & (group_size - 1)}, piece.settings.bits, job.dtype, 0, 0};
  }

  CGX_DEVICE void run() {
    const bool encodes = holds_codes(job_.destination, piece());
    const int passes = encodes && count_ > kTileValues ? 2 : 1;
    Pass pass{};
    CGX_KEEP_LOOP
    for (int left = passes; left > 0; --left) {
      pass = {left == passes, left == 1, pass.range};
      CGX_KEEP_LOOP
      for (part_.start = 0; part_.start == 0 || part_.start < count_; part_.start += kTileValues) {
        part_.count = count_ - part_.start < kTileValues ? count_ - part_.start : kTileValues;
        Values values;
        evaluate(values);
        part_.group = part_.group.opaque();
        if (encodes) {
          with_codec(piece().settings.codec, [&](auto codec) {
            encode(codec, values, seed_of(job_.destination), part_, pass, block_in(job_.destination));
          });
        } else {
          write_plain(values);
        }
      }
    }
  }

 private:
  // Unpacked at each use, as there are no registers to keep it in.
  CGX_DEVICE Piece piece() const { return tiling_.piece(); }

  // Plain values that are merely moved keep their bits, and `values` carries them unconverted.
  CGX_DEVICE bool copies() const {
    return job_.unchanged && !holds_codes(job_.addends[0].source(), piece()) &&
           !holds_codes(job_.destination, piece()) && tiling_.scale_codes == nullptr;
  }

  CGX_DEVICE bool is_scaled(Form form) const {
    return form == Form::kTensor && tiling_.scale_codes != nullptr;
  }

  template <Direction Way>
  CGX_DEVICE void apply_scales(Values& values) const {
    const std::int64_t first = piece().first_block * tiling_.block_size + first_value_ + part_.start;
    rescale<Way>(values, piece().scales, first, part_.count, part_.group.opaque(), job_.dtype);
  }

  CGX_DEVICE void evaluate(Values& sums) {
    CGX_UNROLL
    for (int i = 0; i < kThreadValues; ++i) sums[i] = -0.0F;  // adding to -0 changes nothing, not even a zero
    CGX_KEEP_LOOP
    for (int index = 0; index < job_.source_count; ++index) {
      const Source source = job_.addends[index].source();
      part_.group = part_.group.opaque();
      Values values;
      Elements elements;
      if (holds_codes(source, piece())) {
        with_codec(piece().settings.codec,
                   [&](auto codec) { decode(codec, block_in(source), seed_of(source), part_, values); });
      } else if (job_.dtype == Dtype::kFloat32) {
        load_floats(values_in(source), part_.count, part_.group, elements);
        widen(elements, Dtype::kFloat32, values);
      } else {
        load_halves(values_in(source), part_.count, part_.group, elements);
        widen(elements, copies() ? Dtype::kFloat32 : job_.dtype, values);
      }
      if (is_scaled(source.form)) {
        apply_scales<Direction::kDivide>(values);
        round_to(job_.dtype, values);
      }
      if (job_.unchanged) {
        CGX_UNROLL
        for (int i = 0; i < kThreadValues; ++i) sums[i] = values[i];
      } else {
        const float weight = source.weight;
        CGX_UNROLL
        for (int i = 0; i < kThreadValues; ++i) sums[i] += weight * values[i];
      }
    }
    if (job_.divisor == 1) return;
    if (job_.reciprocal != 0) {
      CGX_UNROLL
      for (int i = 0; i < kThreadValues; ++i) sums[i] *= job_.reciprocal;
    } else {
      CGX_UNROLL
      for (int i = 0; i < kThreadValues; ++i) sums[i] /= job_.divisor;
    }
  }

  CGX_DEVICE void write_plain(Values& values) const {
    if (is_scaled(job_.destination.form)) {
      round_to(job_.dtype, values);
      apply_scales<Direction::kMultiply>(values);
    }
    Elements elements;
    narrow(values, copies() ? Dtype::kFloat32 : job_.dtype, elements);
    std::byte* to = values_in(job_.destination);
    if (job_.dtype == Dtype::kFloat32) return store_floats(elements, part_.count, part_.group, to);
    store_halves(elements, part_.count, part_.group, to);
    // In a message, an odd number of 16-bit values is padded to a whole word.
    if (job_.destination.form == Form::kPacked && part_.count % 2 != 0 && part_.group.lane == 0) {
      reinterpret_cast<std::uint16_t*>(to)[part_.count] = 0;
    }
  }

  template <typename Byte>
  CGX_DEVICE Byte* values_in(const Operand<Byte>& operand) const {
    return locate(operand, piece()) + (first_value_ + part_.start) * size_of(job_.dtype);
  }

  template <typename Byte>
  CGX_DEVICE Byte* block_in(const Operand<Byte>& operand) const {
    return locate(operand, piece()) + block_ * block_stride_;
  }

  template <typename Byte>
  CGX_DEVICE std::uint64_t seed_of(const Operand<Byte>& operand) const {
    return hadamard::block_seed(mix(operand.seed, piece().key), piece().first_block + block_);
  }

  const Job& job_;
  const TiledPiece& tiling_;
  std::int64_t block_;  // this group's, counted from the piece's start
  std::int64_t first_value_;
  int block_stride_;
  int count_;  // of the whole block
  BlockPart part_;
};

CGX_DEVICE void combine_tile(const Job& job, int tile) {
  int low = job.first_piece;
  int first_tile = 0;
  for (int high = job.end_piece - 1; low < high;) {
    const int middle = (low + high) / 2;
    if (job.pieces[middle].end_tile <= tile) {
      low = middle + 1;
      first_tile = job.pieces[middle].end_tile;
    } else {
      high = middle;
    }
  }
  TileCombiner(job, job.pieces[low], tile - first_tile, tile == job.pieces[low].end_tile - 1).run();
}

}  // namespace cgx::codec::cuda
