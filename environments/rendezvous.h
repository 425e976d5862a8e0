#pragma once

#include <memory>
#include <string>

#include "base/socket.h"
#include "environments/launch.h"
#include "environments/roll_call.h"

namespace cgx::environments {

struct RendezvousOptions {
  Launch launch;
  Report self;
  Duration timeout;
  Duration settle;  // see RollCallOptions

  // These make torch's stores, and throw StoreLost.
  std::shared_ptr<Store> (*serve)(Socket listener, int port);
  std::shared_ptr<Store> (*connect)(const std::string& address, int port);
  std::shared_ptr<Store> group_store;  // of a process group that exists already; no other is then needed
};

struct RendezvousResult : RollCallResult {
  std::string store_address{};     // numeric; empty if no store was needed, or the group's was used
  std::string interface {};        // the one that leads to the other processes; empty if that is not known
  std::string main_host{};         // if it had to be looked for among several
  std::shared_ptr<Store> store{};  // the connection that was made to that address
};

// Serves or finds the job's store, and calls the roll there. Throws a Refusal. After a success the store is
// served until the process ends, since the process group goes on to use it.
RendezvousResult rendezvous(RendezvousOptions options, Progress& progress);

// For a launch that `can_ask_mpi`: rank 0 tells the others where it will serve the store. Throws a Refusal.
void ask_mpi_for_store(Launch& launch, Duration timeout);

int free_port();

}  // namespace cgx::environments
