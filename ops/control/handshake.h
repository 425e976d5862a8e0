#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "ops/control/membership.h"
#include "ops/control/process.h"
#include "ops/control/socket.h"

namespace cgx::control {

// The part of torch's store that a rendezvous needs. No call waits for another rank.
class Store {
 public:
  virtual ~Store() = default;
  virtual void set(const std::string& key, const std::string& value) = 0;
  virtual bool has(const std::vector<std::string>& keys) = 0;
  virtual std::vector<std::string> get(const std::vector<std::string>& keys) = 0;
  virtual void erase(const std::string& key) = 0;
};

struct Connections {
  Membership membership;
  std::vector<Socket> sockets;  // to each other member, by rank
  std::string nonce;            // the same on all members, and never again
};

// Introduces the members of a new group to each other. They must all bring the same `terms`. Throws
// std::runtime_error with the rank at fault. No port stays open and nothing stays in the store.
Connections connect_members(Store& store, Membership membership, const std::string& terms,
                            std::chrono::milliseconds timeout, Process& process);

}  // namespace cgx::control
