#pragma once

#include <cstdint>
#include <string_view>

namespace cgx {

// FNV-1a. Unlike std::hash it is the same on every host, so ranks may compare it. To hash several texts, pass
// the hash so far.
constexpr std::uint64_t hash_of(std::string_view text, std::uint64_t hash = 0xcbf29ce484222325) {
  for (const unsigned char byte : text) hash = (hash ^ byte) * 0x100000001b3;
  return hash;
}

}  // namespace cgx
