#pragma once

// What `quantize` returns: a header that says how to decode, then the packed blocks. The collective sends
// blocks alone, as its ranks have already agreed on all that a header would say.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "ops/codec/settings.h"

namespace cgx::codec {

inline constexpr std::size_t kMessageHeaderBytes = 32;

struct MessageHeader {
  Settings settings;  // never exact
  std::uint64_t seed = 0;
  std::int64_t numel = 0;

  // The size of the whole message.
  std::size_t message_size() const;
  std::array<std::byte, kMessageHeaderBytes> to_bytes() const;
};

// Reads the header from `start`, the first kMessageHeaderBytes of a message of `message_size` bytes, or all
// of a shorter one. Throws std::invalid_argument unless it is valid and the size is the one that it implies.
// Any bytes at all may follow a valid header: they decode without fault.
MessageHeader parse_message_header(std::span<const std::byte> start, std::size_t message_size);

}  // namespace cgx::codec
