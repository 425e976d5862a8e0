#include "ops/control/note.h"

#include <bit>
#include <cstring>
#include <stdexcept>

namespace cgx::control {
namespace {

constexpr std::size_t kMaxText = 4000;

struct Header {
  std::uint32_t kind;
  std::uint32_t text_bytes;
  std::uint64_t calls;
  std::uint64_t position;
  std::uint64_t fingerprint;
  std::int64_t sent;
  std::int64_t expected;
};
static_assert(sizeof(Header) == 48 && std::endian::native == std::endian::little);

}  // namespace

std::string printable(std::string_view text) {
  std::string result(text.substr(0, kMaxText));
  for (char& letter : result) {
    if (letter != '\n' && (letter < ' ' || letter > '~')) letter = '?';
  }
  return result;
}

void append(const Note& note, std::string& bytes) {
  const std::string_view text = std::string_view(note.text).substr(0, kMaxText);
  const Header header{static_cast<std::uint32_t>(note.kind),
                      static_cast<std::uint32_t>(text.size()),
                      note.calls,
                      note.position,
                      note.fingerprint,
                      note.sent,
                      note.expected};
  bytes.append(reinterpret_cast<const char*>(&header), sizeof header).append(text);
}

std::optional<Note> take_note(std::string_view& bytes) {
  Header header{};
  if (bytes.size() < sizeof header) return std::nullopt;
  std::memcpy(&header, bytes.data(), sizeof header);
  if (header.kind > static_cast<std::uint32_t>(Note::Kind::kGoodbye) || header.text_bytes > kMaxText) {
    throw std::runtime_error("sent a malformed control message");
  }
  if (bytes.size() < sizeof header + header.text_bytes) return std::nullopt;
  const std::string_view text = bytes.substr(sizeof header, header.text_bytes);
  bytes.remove_prefix(sizeof header + header.text_bytes);
  return Note{static_cast<Note::Kind>(header.kind),
              header.calls,
              header.position,
              header.fingerprint,
              header.sent,
              header.expected,
              printable(text)};
}

}  // namespace cgx::control
