#pragma once

#include <string>

#include "base/store.h"
#include "ops/control/membership.h"
#include "ops/control/mesh.h"
#include "ops/control/process.h"

namespace cgx::control {

struct Connections {
  Membership membership;  // with every member's host
  Sockets sockets;
  std::string nonce;  // the same on all members, and never again
};

// The handshake of a new group. The members gather each other's addresses through the store, and check that
// all make the same group with the same `settings`. Then they connect as their Tree says: each calls the
// lower ranks and answers the higher ones. Throws std::runtime_error with the rank at fault.
Connections connect_members(Store& store, Membership membership, const std::string& settings,
                            Duration timeout, Process& process);

}  // namespace cgx::control
