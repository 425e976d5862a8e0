// Cuts each piece into chunks and strings the kernels' steps together. All arithmetic is in the kernels.

#include "ops/codec/combine.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "ops/codec/kernels.h"

namespace cgx::codec {
namespace {

// Up to kChunk values: whole hadamard blocks of one size, a part of one minmax block, or any plain values.
struct Chunk {
  std::int64_t begin;  // counted from the piece's start, like `block`
  int count;
  int padded_count;  // more than `count` only for a short hadamard block
  std::int64_t block = 0;
  // What a step reads or writes of the packed piece, in bytes.
  std::int64_t code_offset = 0;
  std::int64_t code_size = 0;
};

// From 2 KiB up, glibc copies with `rep movsb`. That is the fastest way on Intel's processors, and on AMD's
// half as fast as its vector loop.
std::size_t bytes_per_copy() {
#ifdef __x86_64__
  if (__builtin_cpu_is("amd")) return 2048;
#endif
  return std::size_t{1} << 30;
}

void copy_in_steps(const std::byte* from, std::size_t bytes, std::byte* to) {
  const std::size_t step = bytes_per_copy();
  for (std::size_t done = 0; done < bytes; done += step) {
    std::memcpy(to + done, from + done, std::min(step, bytes - done));
  }
}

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
        encodes_(holds_codes(destination, piece)),
        block_stride_(settings_.exact() ? 0 : block_bytes(settings_, settings_.block_size)),
        packed_size_(static_cast<std::int64_t>(packed_size(settings_, dtype, piece.numel))) {}

  void run() {
    const auto coded = [this](const Source& source) { return holds_codes(source, piece_); };
    if (!encodes_ && std::none_of(sources_.begin(), sources_.end(), coded)) return combine_plain();
    const auto plain = std::find_if_not(sources_.begin(), sources_.end(), coded);
    streamed_ = plain != sources_.end() ? locate(*plain, piece_)
                : encodes_              ? nullptr
                                        : locate(destination_, piece_);
    with_codec(settings_.codec, [this](auto codec) { this->combine_blocks(codec); });
  }

 private:
  static int chunk_count(std::int64_t left) { return static_cast<int>(std::min<std::int64_t>(left, kChunk)); }

  void combine_plain() {
    std::byte* to = locate(destination_, piece_);
    const std::size_t bytes = piece_.numel * size_of(dtype_);
    if (!unchanged_ || has_scales()) {
      const bool streams = kernels_.sum_plain != nullptr && !has_scales();
      std::int64_t begin = streams ? kernels_.sum_plain(piece_, dtype_, sources_, divisor_, to) : 0;
      for (; begin < piece_.numel; begin += kChunk) {
        const int count = chunk_count(piece_.numel - begin);
        write_plain({begin, count, count});
      }
    } else if (const std::byte* from = locate(sources_[0], piece_); from != to) {
      copy_in_steps(from, bytes, to);
    }
    if (destination_.form == Form::kPacked) std::fill(to + bytes, to + packed_size_, std::byte{0});
  }

  void combine_blocks(Hadamard /*codec*/) {
    const int size = settings_.block_size;
    const std::int64_t whole_blocks = piece_.numel / size;
    const int blocks_per_chunk = kChunk / size;
    for (std::int64_t block = 0; block < whole_blocks; block += blocks_per_chunk) {
      const auto blocks = static_cast<int>(std::min<std::int64_t>(whole_blocks - block, blocks_per_chunk));
      write_hadamard(
          {block * size, blocks * size, blocks * size, block, block * block_stride_, blocks * block_stride_});
    }
    if (const auto rest = static_cast<int>(piece_.numel % size); rest > 0) {
      write_hadamard({whole_blocks * size, rest, code_count(settings_.codec, rest), whole_blocks,
                      whole_blocks * block_stride_, block_bytes(settings_, rest)});
    }
  }

  void write_hadamard(const Chunk& chunk) {
    if (!encodes_) return write_plain(chunk);
    const float* values = evaluate(chunk);
    write_codes(chunk, [&](std::byte* to) {
      kernels_.encode_hadamard(values, run_of(chunk, destination_.seed), to);
    });
  }

  void decode(Hadamard /*codec*/, const Source& source, const Chunk& chunk, Sum sum) {
    kernels_.decode_hadamard(read_codes(source, chunk), run_of(chunk, source.seed), sum);
  }

  HadamardRun run_of(const Chunk& chunk, std::uint64_t seed) const {
    const int size = std::min(chunk.padded_count, settings_.block_size);
    const std::uintptr_t upcoming = streamed_ == nullptr ? reinterpret_cast<std::uintptr_t>(buffer_.data())
                                                         : reinterpret_cast<std::uintptr_t>(streamed_) +
                                                               (chunk.begin + kChunk) * size_of(dtype_);
    return {size,    chunk.padded_count / size, settings_.bits,
            dtype_,  mix(seed, piece_.key),     piece_.first_block + chunk.block,
            upcoming};
  }

  void combine_blocks(MinMax /*codec*/) {
    for (std::int64_t block = 0, left = piece_.numel; left > 0; ++block, left -= settings_.block_size) {
      const std::int64_t count = std::min<std::int64_t>(left, settings_.block_size);
      if (encodes_) {
        write_minmax(block, count);
      } else {
        for_each_minmax_chunk(block, count, [this](const Chunk& chunk) { write_plain(chunk); });
      }
    }
  }

  template <typename Visit>
  void for_each_minmax_chunk(std::int64_t block, std::int64_t block_count, Visit visit) const {
    for (std::int64_t start = 0; start < block_count; start += kChunk) {
      const int count = chunk_count(block_count - start);
      visit(Chunk{block * settings_.block_size + start, count, count, block,
                  block * block_stride_ + minmax::kHeaderBytes + code_bytes(start, settings_.bits),
                  code_bytes(count, settings_.bits)});
    }
  }

  // A block that is longer than the buffer is evaluated twice: for its range, then for its codes.
  void write_minmax(std::int64_t block, std::int64_t count) {
    const float* values = nullptr;
    minmax::Range range;
    for_each_minmax_chunk(block, count, [&](const Chunk& chunk) {
      values = evaluate(chunk);
      kernels_.widen_range(values, chunk.count, range);
    });
    const minmax::Quantizer quantizer = minmax::quantizer_for(settings_.bits, range, dtype_);
    std::byte* header = locate(destination_, piece_) + block * block_stride_;
    std::memcpy(header, &quantizer.header, sizeof quantizer.header);
    if (!quantizer.needs_codes()) {
      std::fill_n(header + minmax::kHeaderBytes, code_bytes(count, settings_.bits), std::byte{0});
      return;
    }
    for_each_minmax_chunk(block, count, [&](const Chunk& chunk) {
      if (count > kChunk) values = evaluate(chunk);
      write_codes(chunk, [&](std::byte* to) {
        kernels_.encode_minmax(values, chunk.count, settings_.bits, quantizer, to);
      });
    });
  }

  void decode(MinMax /*codec*/, const Source& source, const Chunk& chunk, Sum sum) {
    minmax::BlockHeader header{};
    std::memcpy(&header, locate(source, piece_) + chunk.block * block_stride_, sizeof header);
    kernels_.decode_minmax(read_codes(source, chunk), chunk.count, settings_.bits, header, dtype_, sum);
  }

  void write_plain(const Chunk& chunk) {
    std::byte* to = values_at(destination_, chunk);
    if (needs_no_buffer(chunk)) {
      add(sources_[0], chunk, {reinterpret_cast<float*>(to), 1, false});
    } else {
      kernels_.write(evaluate(chunk), chunk.count, dtype_, to);
    }
    if (is_scaled(destination_)) rescale_chunk(chunk, Direction::kMultiply, to, to);
  }

  // Returns the chunk's result in float32, followed by zeros where the block is padded.
  const float* evaluate(const Chunk& chunk) {
    if (needs_no_buffer(chunk) && !holds_codes(sources_[0], piece_)) {
      return reinterpret_cast<const float*>(read_plain(sources_[0], chunk));
    }
    // A padded block is decoded whole, and may be added to a plain source, which stops short.
    clear_padding(chunk);
    for (std::size_t i = 0; i < sources_.size(); ++i) {
      add(sources_[i], chunk, {buffer_.data(), sources_[i].weight, i > 0});
    }
    clear_padding(chunk);
    if (divisor_ != 1) kernels_.divide(buffer_.data(), chunk.count, divisor_);
    return buffer_.data();
  }

  void add(const Source& source, const Chunk& chunk, Sum sum) {
    if (!holds_codes(source, piece_))
      return kernels_.read(read_plain(source, chunk), dtype_, chunk.count, sum);
    with_codec(settings_.codec, [&](auto codec) { this->decode(codec, source, chunk, sum); });
  }

  bool needs_no_buffer(const Chunk& chunk) const {
    return unchanged_ && dtype_ == Dtype::kFloat32 && chunk.count == chunk.padded_count;
  }

  void clear_padding(const Chunk& chunk) {
    std::fill(buffer_.begin() + chunk.count, buffer_.begin() + chunk.padded_count, 0.0F);
  }

  template <typename Byte>
  Byte* values_at(const Operand<Byte>& operand, const Chunk& chunk) const {
    return locate(operand, piece_) + chunk.begin * size_of(dtype_);
  }

  bool has_scales() const { return piece_.scales.codes != nullptr; }

  template <typename Byte>
  bool is_scaled(const Operand<Byte>& operand) const {
    return operand.form == Form::kTensor && has_scales();
  }

  void rescale_chunk(const Chunk& chunk, Direction direction, const std::byte* from, std::byte* to) const {
    const std::int64_t first = piece_.first_block * settings_.block_size + chunk.begin;
    rescale(kernels_, piece_.scales, first, chunk.count, direction, dtype_, from, to);
  }

  const std::byte* read_plain(const Source& source, const Chunk& chunk) {
    if (!is_scaled(source)) return values_at(source, chunk);
    auto* const scaled = reinterpret_cast<std::byte*>(scaled_.data());
    rescale_chunk(chunk, Direction::kDivide, values_at(source, chunk), scaled);
    return scaled;
  }

  // A step's slack falls on the piece's later bytes, which are written later. At its end, a copy stands in.
  bool has_slack(const Chunk& chunk) const {
    return chunk.code_offset + chunk.code_size + kCodeSlack <= packed_size_;
  }

  const std::byte* read_codes(const Source& source, const Chunk& chunk) {
    const std::byte* from = locate(source, piece_) + chunk.code_offset;
    if (has_slack(chunk)) return from;
    std::memcpy(last_codes_.data(), from, chunk.code_size);
    return last_codes_.data();
  }

  template <typename Step>
  void write_codes(const Chunk& chunk, Step step) {
    std::byte* to = locate(destination_, piece_) + chunk.code_offset;
    if (has_slack(chunk)) return step(to);
    step(last_codes_.data());
    std::memcpy(to, last_codes_.data(), chunk.code_size);
  }

  static constexpr int kMaxCodeSize = kChunk + kChunk / hadamard::kMinSize * hadamard::kHeaderBytes;

  alignas(64) std::array<float, kChunk> buffer_;
  alignas(64) std::array<float, kChunk> scaled_;  // in the dtype
  std::array<std::byte, kMaxCodeSize + kCodeSlack> last_codes_;
  const Kernels& kernels_;
  const Piece& piece_;
  const Settings settings_;
  const Dtype dtype_;
  const std::span<const Source> sources_;
  const float divisor_;
  const Destination& destination_;
  const bool unchanged_;  // the result is the only source, as it is
  const bool encodes_;
  const std::int64_t block_stride_;
  const std::int64_t packed_size_;
  const std::byte* streamed_ = nullptr;  // the plain operand that is fetched ahead
};

}  // namespace

std::span<const Kernels* const> supported_kernels() {
#if defined(__x86_64__)
  static constexpr std::array kTables = {&kAvx512Kernels, &kAvx2Kernels, &kScalarKernels};
  // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return std::span(kTables).last(1);
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl")) {
    return std::span(kTables).last(2);
  }
#elif defined(__aarch64__)
  static constexpr std::array kTables = {&kNeonKernels, &kScalarKernels};
#else
  static constexpr std::array kTables = {&kScalarKernels};
#endif
  return kTables;
}

void combine_with(const Kernels& kernels, std::span<const Piece> pieces, Dtype dtype,
                  std::span<const Source> sources, float divisor, const Destination& destination) {
  const IeeeMode ieee_mode;
  for (const Piece& piece : pieces) {
    if (piece.numel > 0) PieceCombiner(kernels, piece, dtype, sources, divisor, destination).run();
  }
}

void combine(std::span<const Piece> pieces, Dtype dtype, std::span<const Source> sources, float divisor,
             const Destination& destination) {
  combine_with(*supported_kernels().front(), pieces, dtype, sources, divisor, destination);
}

}  // namespace cgx::codec
