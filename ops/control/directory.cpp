#include "ops/control/directory.h"

#include <cstring>

namespace cgx::control {

std::string Directory::hello_to(int peer) const {
  return entries[peer].token + std::string(reinterpret_cast<const char*>(&rank), sizeof rank);
}

std::size_t Directory::hello_size() const {
  return entries[rank].token.size() + sizeof rank;
}

std::optional<int> Directory::sender_of(std::string_view hello) const {
  const std::string& token = entries[rank].token;
  if (hello.size() != hello_size() || !hello.starts_with(token)) return std::nullopt;
  int sender = 0;
  std::memcpy(&sender, &hello[token.size()], sizeof sender);
  if (sender < 0 || sender >= std::ssize(entries) || sender == rank) return std::nullopt;
  return sender;
}

}  // namespace cgx::control
