#include "ops/codec/message.h"

#include <bit>
#include <cstring>
#include <stdexcept>
#include <string>

namespace cgx::codec {
namespace {

constexpr std::array<char, 3> kMagic = {'C', 'G', 'X'};

struct Fields {
  std::array<char, 3> magic;
  std::uint8_t version;
  std::uint8_t codec;
  std::uint8_t bits;
  std::array<std::uint8_t, 6> reserved;
  std::uint32_t block_size;
  std::uint64_t seed;
  std::uint64_t numel;
};
static_assert(sizeof(Fields) == kMessageHeaderBytes);

[[noreturn]] void refuse(const std::string& reason) {
  throw std::invalid_argument("packed is not what cgx::quantize returned: " + reason);
}

std::string in_hex(std::span<const char> bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const char byte : bytes) text += {kDigits[(byte >> 4) & 15], kDigits[byte & 15]};
  return text;
}

Settings settings_of(const Fields& fields) {
  if (fields.codec >= kCodecs.size()) {
    std::string choices;
    for (std::size_t i = 0; i < kCodecs.size(); ++i)
      choices += (i == 0 ? "" : " or ") + std::to_string(i) + " (" + std::string(kCodecs[i].name) + ")";
    refuse("its codec must be " + choices + ", got " + std::to_string(fields.codec));
  }
  try {
    return parse_compressed_settings(fields.bits, kCodecs[fields.codec].name, fields.block_size);
  } catch (const std::invalid_argument& error) {
    refuse(std::string("its ") + error.what());
  }
}

}  // namespace

std::size_t MessageHeader::message_size() const {
  return kMessageHeaderBytes + packed_size(settings, Dtype::kFloat32, numel);
}

std::array<std::byte, kMessageHeaderBytes> MessageHeader::to_bytes() const {
  const Fields fields = {kMagic,
                         kFormatVersion,
                         static_cast<std::uint8_t>(settings.codec),
                         static_cast<std::uint8_t>(settings.bits),
                         {},
                         static_cast<std::uint32_t>(settings.block_size),
                         seed,
                         static_cast<std::uint64_t>(numel)};
  return std::bit_cast<std::array<std::byte, kMessageHeaderBytes>>(fields);
}

MessageHeader parse_message_header(std::span<const std::byte> start, std::size_t message_size) {
  if (start.size() < kMessageHeaderBytes) {
    refuse("it has " + std::to_string(message_size) + " bytes, and the header alone takes " +
           std::to_string(kMessageHeaderBytes));
  }
  Fields fields{};
  std::memcpy(&fields, start.data(), sizeof fields);
  if (fields.magic != kMagic) {
    refuse("its header must start with the bytes " + in_hex(kMagic) + " ('CGX'), got " +
           in_hex(fields.magic));
  }
  if (fields.version != kFormatVersion) {
    throw std::invalid_argument("packed has format version " + std::to_string(fields.version) +
                                ", and this library reads version " + std::to_string(kFormatVersion) +
                                ". Decode it with the release of lightning-cgx that wrote it");
  }
  for (const std::uint8_t byte : fields.reserved) {
    if (byte != 0) refuse("bytes 6 to 11 of its header must be 0, got " + std::to_string(byte));
  }

  const MessageHeader header = {settings_of(fields), fields.seed, static_cast<std::int64_t>(fields.numel)};
  // No tensor is this long, and the size of a longer one could overflow.
  if (fields.numel >= std::uint64_t{1} << 56) {
    refuse("its length must be under 2^56 values, got " + std::to_string(fields.numel));
  }
  if (header.message_size() != message_size) {
    refuse("its " + std::to_string(header.numel) + " values (" + describe(header.settings) + ") take " +
           std::to_string(header.message_size()) + " bytes, got " + std::to_string(message_size));
  }
  return header;
}

}  // namespace cgx::codec
