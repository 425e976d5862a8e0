// Walks the blocks of each piece and strings the kernels' steps together. All arithmetic is in the kernels.

#include "ops/codec/combine.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "ops/codec/ieee_mode.h"
#include "ops/codec/kernels.h"

namespace cgx::codec {
namespace {

// Up to kChunk values of one block.
struct Chunk {
  std::int64_t block;  // counted from the piece's start
  std::int64_t start;  // within the block
  int count;
};

class PieceCombiner {
 public:
  PieceCombiner(const Kernels& kernels, const Piece& piece, Dtype dtype, std::span<const Source> sources,
                float divisor, const Destination& destination)
      : kernels_(kernels),
        piece_(piece),
        settings_(piece.settings),
        dtype_(dtype),
        sources_(sources),
        divisor_(divisor),
        destination_(destination),
        unchanged_(sources.size() == 1 && sources[0].weight == 1 && divisor == 1),
        block_stride_(settings_.exact() ? 0 : block_bytes(settings_, settings_.block_size)) {}

  void run() {
    const auto coded = [this](const auto& operand) { return holds_codes(operand, piece_); };
    if (!coded(destination_) && std::none_of(sources_.begin(), sources_.end(), coded)) {
      combine_plain();
      return;
    }
    for (std::int64_t block = 0, left = piece_.numel; left > 0; ++block, left -= settings_.block_size) {
      const auto count = static_cast<int>(std::min<std::int64_t>(left, settings_.block_size));
      if (!coded(destination_)) {
        for_each_chunk(block, count, [this](const Chunk& chunk) { write_plain(chunk); });
      } else if (settings_.codec == Codec::kHadamard) {
        write_hadamard({block, 0, count});
      } else {
        write_minmax(block, count);
      }
    }
  }

 private:
  template <typename Visit>
  static void for_each_chunk(std::int64_t block, std::int64_t count, Visit visit) {
    for (std::int64_t start = 0; start < count; start += kChunk) {
      visit(Chunk{block, start, static_cast<int>(std::min<std::int64_t>(count - start, kChunk))});
    }
  }

  template <typename Byte>
  Byte* values_at(const Operand<Byte>& operand, const Chunk& chunk) const {
    return locate(operand, piece_) + (chunk.block * settings_.block_size + chunk.start) * size_of(dtype_);
  }

  template <typename Byte>
  Byte* block_at(const Operand<Byte>& operand, std::int64_t block) const {
    return locate(operand, piece_) + block * block_stride_;
  }

  std::int64_t minmax_codes_offset(const Chunk& chunk) const {
    return minmax::kHeaderBytes + code_bytes(chunk.start, settings_.bits);
  }

  HadamardBlock hadamard_block(std::uint64_t seed, const Chunk& chunk) const {
    return {hadamard::padded_size(chunk.count), settings_.bits, dtype_,
            hadamard::block_seed(seed, piece_.key, piece_.first_block + chunk.block)};
  }

  bool is_padded(const Chunk& chunk) const {
    return settings_.codec == Codec::kHadamard && chunk.count != settings_.block_size;
  }

  void add(const Source& source, const Chunk& chunk, const Sum& sum) const {
    if (!holds_codes(source, piece_)) {
      kernels_.read(values_at(source, chunk), dtype_, chunk.count, sum);
      return;
    }
    const std::byte* block = block_at(source, chunk.block);
    if (settings_.codec == Codec::kHadamard) {
      kernels_.decode_hadamard(block, hadamard_block(source.seed, chunk), sum);
    } else {
      minmax::Header header{};
      std::memcpy(&header, block, sizeof header);
      kernels_.decode_minmax(block + minmax_codes_offset(chunk), chunk.count, settings_.bits, header, dtype_,
                             sum);
    }
  }

  // Returns the chunk's result in float32, followed by zeros where the block is padded.
  const float* evaluate(const Chunk& chunk) {
    if (unchanged_ && dtype_ == Dtype::kFloat32 && !holds_codes(sources_[0], piece_) && !is_padded(chunk)) {
      return reinterpret_cast<const float*>(values_at(sources_[0], chunk));
    }
    // A padded block is decoded whole, and may be added to a plain source, which stops short.
    if (is_padded(chunk)) clear_padding(chunk);
    for (std::size_t i = 0; i < sources_.size(); ++i) {
      add(sources_[i], chunk, {buffer_.data(), sources_[i].weight, i > 0});
    }
    if (is_padded(chunk)) clear_padding(chunk);
    if (divisor_ != 1) kernels_.divide(buffer_.data(), chunk.count, divisor_);
    return buffer_.data();
  }

  void clear_padding(const Chunk& chunk) {
    std::fill(buffer_.begin() + chunk.count, buffer_.begin() + hadamard::padded_size(chunk.count), 0.0F);
  }

  void write_plain(const Chunk& chunk) {
    std::byte* to = values_at(destination_, chunk);
    if (unchanged_ && dtype_ == Dtype::kFloat32 && !is_padded(chunk)) {
      add(sources_[0], chunk, {reinterpret_cast<float*>(to), 1, false});
    } else {
      kernels_.write(evaluate(chunk), chunk.count, dtype_, to);
    }
  }

  void write_hadamard(const Chunk& chunk) {
    kernels_.encode_hadamard(evaluate(chunk), hadamard_block(destination_.seed, chunk),
                             block_at(destination_, chunk.block));
  }

  // A block that is longer than the buffer is evaluated twice: for its range, then for its codes.
  void write_minmax(std::int64_t block, int count) {
    const float* values = nullptr;
    minmax::Range range;
    for_each_chunk(block, count, [&](const Chunk& chunk) {
      values = evaluate(chunk);
      kernels_.widen_range(values, chunk.count, range);
    });
    const minmax::Quantizer quantizer = minmax::quantizer_for(settings_.bits, range, dtype_);
    std::byte* to = block_at(destination_, block);
    std::memcpy(to, &quantizer.header, sizeof quantizer.header);
    if (!quantizer.needs_codes()) {
      std::fill_n(to + minmax::kHeaderBytes, code_bytes(count, settings_.bits), std::byte{0});
      return;
    }
    for_each_chunk(block, count, [&](const Chunk& chunk) {
      kernels_.encode_minmax(count > kChunk ? evaluate(chunk) : values, chunk.count, settings_.bits,
                             quantizer, to + minmax_codes_offset(chunk));
    });
  }

  void combine_plain() {
    std::byte* to = locate(destination_, piece_);
    const std::size_t bytes = piece_.numel * size_of(dtype_);
    if (!unchanged_) {
      for_each_chunk(0, piece_.numel, [this](const Chunk& chunk) {
        for (std::size_t i = 0; i < sources_.size(); ++i) {
          add(sources_[i], chunk, {buffer_.data(), sources_[i].weight, i > 0});
        }
        if (divisor_ != 1) kernels_.divide(buffer_.data(), chunk.count, divisor_);
        kernels_.write(buffer_.data(), chunk.count, dtype_, values_at(destination_, chunk));
      });
    } else if (const std::byte* from = locate(sources_[0], piece_); from != to) {
      std::memcpy(to, from, bytes);
    }
    if (destination_.form == Form::kPacked) {
      std::fill(to + bytes, to + packed_size(settings_, dtype_, piece_.numel), std::byte{0});
    }
  }

  alignas(64) std::array<float, kChunk> buffer_;
  const Kernels& kernels_;
  const Piece& piece_;
  const Settings settings_;
  const Dtype dtype_;
  const std::span<const Source> sources_;
  const float divisor_;
  const Destination& destination_;
  const bool unchanged_;  // the result is the only source, as it is
  const std::int64_t block_stride_;
};

}  // namespace

void combine(std::span<const Piece> pieces, Dtype dtype, std::span<const Source> sources, float divisor,
             const Destination& destination) {
  const IeeeMode ieee_mode;
  for (const Piece& piece : pieces) {
    if (piece.numel > 0) PieceCombiner(kScalarKernels, piece, dtype, sources, divisor, destination).run();
  }
}

}  // namespace cgx::codec
