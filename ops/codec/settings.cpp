#include "ops/codec/settings.h"

#include <bit>
#include <stdexcept>

#include "ops/codec/format.h"

namespace cgx::codec {
namespace {

Codec parse_codec(std::string_view name) {
  std::string choices;
  for (std::size_t i = 0; i < kCodecs.size(); ++i) {
    if (name == kCodecs[i].name) return static_cast<Codec>(i);
    choices += (i == 0 ? "'" : " or '") + std::string(kCodecs[i].name) + "'";
  }
  throw std::invalid_argument("codec must be " + choices + ", got '" + std::string(name) + "'");
}

void check_block_size(const CodecTraits& codec, std::int64_t size) {
  const bool in_range = size >= codec.min_block_size && size <= codec.max_block_size;
  if (in_range && (!codec.power_of_two || std::has_single_bit(static_cast<std::uint64_t>(size)))) return;
  throw std::invalid_argument(
      std::string("block_size must be ") + (codec.power_of_two ? "a power of two " : "") + "from " +
      std::to_string(codec.min_block_size) + " to " + std::to_string(codec.max_block_size) + " for the " +
      std::string(codec.name) + " codec, got " + std::to_string(size));
}

}  // namespace

Settings parse_settings(std::int64_t bits, std::string_view codec, std::optional<std::int64_t> block_size) {
  if ((bits < 1 || bits > 8) && bits != kExactBits) {
    throw std::invalid_argument("bits must be from 1 to 8, or 32 for exact, got " + std::to_string(bits));
  }
  const Codec parsed = parse_codec(codec);
  const std::int64_t size = block_size.value_or(traits_of(parsed).default_block_size);
  check_block_size(traits_of(parsed), size);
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
