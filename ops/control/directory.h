#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/socket.h"

namespace cgx::control {

// How the members of a group call each other. Both ends begin a connection with a hello, which is the
// receiver's token and the sender's rank. So a stray connection is not taken for a member's.
struct Directory {
  struct Entry {
    Endpoint endpoint;
    std::string token;
  };

  int rank = 0;
  std::vector<Entry> entries{};

  std::string hello_to(int peer) const;

  // For a hello to this rank.
  std::size_t hello_size() const;
  std::optional<int> sender_of(std::string_view hello) const;
};

}  // namespace cgx::control
