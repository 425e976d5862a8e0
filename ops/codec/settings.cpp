#include "ops/codec/settings.h"

#include <bit>
#include <stdexcept>

#include "ops/codec/format.h"

namespace cgx::codec {
namespace {

constexpr std::int64_t kMaxMinMaxBlock = std::int64_t{1} << 30;

Codec parse_codec(std::string_view name) {
  for (const Codec codec : {Codec::kHadamard, Codec::kMinMax}) {
    if (name == name_of(codec)) return codec;
  }
  throw std::invalid_argument("codec must be 'hadamard' or 'minmax', got '" + std::string(name) + "'");
}

void check_block_size(Codec codec, std::int64_t size) {
  if (codec == Codec::kMinMax) {
    if (size >= 1 && size <= kMaxMinMaxBlock) return;
    throw std::invalid_argument("block_size must be from 1 to " + std::to_string(kMaxMinMaxBlock) +
                                " for the minmax codec, got " + std::to_string(size));
  }
  if (size >= hadamard::kMinSize && size <= hadamard::kMaxSize &&
      std::has_single_bit(static_cast<std::uint64_t>(size))) {
    return;
  }
  throw std::invalid_argument("block_size must be a power of two from " + std::to_string(hadamard::kMinSize) +
                              " to " + std::to_string(hadamard::kMaxSize) + " for the hadamard codec, got " +
                              std::to_string(size));
}

}  // namespace

std::string_view name_of(Codec codec) {
  return codec == Codec::kHadamard ? "hadamard" : "minmax";
}

Settings parse_settings(std::int64_t bits, std::string_view codec, std::optional<std::int64_t> block_size) {
  if ((bits < 1 || bits > 8) && bits != kExactBits) {
    throw std::invalid_argument("bits must be from 1 to 8, or 32 for exact, got " + std::to_string(bits));
  }
  const Codec parsed = parse_codec(codec);
  const std::int64_t size = block_size.value_or(parsed == Codec::kHadamard ? 256 : 512);
  check_block_size(parsed, size);
  if (bits == kExactBits) return {};
  return {parsed, static_cast<std::int32_t>(bits), static_cast<std::int32_t>(size)};
}

Settings parse_compressed_settings(std::int64_t bits, std::string_view codec,
                                   std::optional<std::int64_t> block_size) {
  if (bits < 1 || bits > 8)
    throw std::invalid_argument("bits must be from 1 to 8, got " + std::to_string(bits));
  return parse_settings(bits, codec, block_size);
}

std::string describe(const Settings& settings) {
  if (settings.exact()) return "exact";
  return std::to_string(settings.bits) + (settings.bits == 1 ? " bit, " : " bits, ") +
         std::string(name_of(settings.codec)) + ", blocks of " + std::to_string(settings.block_size);
}

std::size_t packed_size(const Settings& settings, Dtype dtype, std::int64_t numel) {
  if (settings.exact()) return code_bytes(numel, 8 * static_cast<int>(size_of(dtype)));
  const std::int64_t rest = numel % settings.block_size;
  return numel / settings.block_size * block_bytes(settings, settings.block_size) +
         (rest > 0 ? block_bytes(settings, rest) : 0);
}

}  // namespace cgx::codec
