#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace cgx::codec {

// The version of the packed format. Ranks that differ in it cannot work together.
inline constexpr int kFormatVersion = 1;

inline constexpr int kExactBits = 32;

// A codec's number is stored in packed messages, and is its place in kCodecs.
enum class Codec : std::uint8_t { kHadamard, kMinMax };

struct CodecTraits {
  std::string_view name;
  int default_block_size;
  int min_block_size;
  int max_block_size;
  bool power_of_two;  // so is every block's size: a short last block is padded with zeros
  int header_bytes;   // before each block's codes
};

// To add a codec, add an entry. The compiler then asks for its kernels wherever `with_codec` is called.
inline constexpr std::array kCodecs = {
    CodecTraits{"hadamard", 256, 32, 1024, true, 4},
    CodecTraits{"minmax", 512, 1, 1 << 30, false, 8},
};

constexpr const CodecTraits& traits_of(Codec codec) {
  return kCodecs[static_cast<std::size_t>(codec)];
}

// As a user spells it.
constexpr std::string_view name_of(Codec codec) {
  return traits_of(codec).name;
}

enum class Dtype : std::uint8_t { kFloat32, kFloat16, kBFloat16 };

constexpr std::size_t size_of(Dtype dtype) {
  return dtype == Dtype::kFloat32 ? 4 : 2;
}

// How values are packed. Exact values keep their dtype; their blocks only say where a run may be cut.
struct Settings {
  Codec codec = Codec::kHadamard;
  std::int32_t bits = kExactBits;
  std::int32_t block_size = 256;

  constexpr bool exact() const { return bits == kExactBits; }
  bool operator==(const Settings&) const = default;
};

// Checks a user's choice of 1 to 8 or 32 bits. With no block size, takes the codec's default. For 32 bits it
// returns Settings{}. Throws std::invalid_argument with the value and what is allowed.
Settings parse_settings(std::int64_t bits, std::string_view codec, std::optional<std::int64_t> block_size);

// The same, where 32 bits are not a choice.
Settings parse_compressed_settings(std::int64_t bits, std::string_view codec,
                                   std::optional<std::int64_t> block_size);

// "exact", or as in "4 bits, hadamard, blocks of 256".
std::string describe(const Settings& settings);

// The size of `numel` packed values, with no header: a multiple of 4. A run that is cut between blocks packs
// to the same bytes in parts as it does whole.
std::size_t packed_size(const Settings& settings, Dtype dtype, std::int64_t numel);

}  // namespace cgx::codec
