#pragma once

#include <string>
#include <string_view>

#include "ops/control/socket.h"

namespace cgx::control {

// What a rank puts in the store, for the other members of a new group.
struct Card {
  static constexpr std::size_t kTokenLength = 32;

  std::string terms;  // all that the members must agree on, in words
  std::string token;  // random hexadecimal digits, which a caller must present
  std::string host;
  std::string machine;
  Endpoint endpoint;

  // This process's card.
  static Card make(std::string terms, Endpoint endpoint);

  // Throws std::runtime_error with what is wrong, which includes another version of the protocol or format.
  static Card parse(std::string_view bytes);
  std::string serialize() const;
};

}  // namespace cgx::control
