#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace cgx::control {

// Counts changes to anything that ranks send each other, apart from the packed format.
inline constexpr int kProtocolVersion = 1;

// What one rank's monitor tells another's. No tensor data travels this way.
struct Note {
  enum class Kind : std::uint8_t {
    kCall,       // I have made call number `calls`, which is `text`
    kSend,       // I am sending you `text` under the tag `sent`
    kHeartbeat,  // I am alive; my Standstill is `position`, `expected`, `fingerprint` and `text`
    kFailure,    // call number `calls` threw here
    kFault,      // the group is broken, because of `text`
    kGoodbye,    // I have finished `calls` calls and leave; `text` is why, if I know of a fault
  };

  Kind kind = Kind::kHeartbeat;
  std::uint64_t calls = 0;
  std::uint64_t position = 0;  // see CallOrder
  std::uint64_t fingerprint = 0;
  std::int64_t sent = 0;  // values for the receiver and expected from it, in an all-to-all
  std::int64_t expected = 0;
  std::string text{};
};

// Text as it arrives: of bounded length, and printable ASCII whatever a peer has sent.
std::string printable(std::string_view text);

void append(const Note& note, std::string& bytes);

// Takes the first note off `bytes`, unless it is incomplete. Throws std::runtime_error if it is malformed.
std::optional<Note> take_note(std::string_view& bytes);

}  // namespace cgx::control
