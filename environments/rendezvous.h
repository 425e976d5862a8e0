#pragma once

#include <functional>
#include <memory>
#include <string>

#include "environments/launch.h"
#include "environments/network.h"
#include "environments/roll_call.h"
#include "environments/task.h"

namespace cgx::environments {

// How stores come to be. Both functions throw StoreLost.
struct StoreMaker {
  std::function<std::shared_ptr<Store>(Socket listener, int port)> serve;
  std::function<std::shared_ptr<Store>(const std::string& address, int port)> connect;
};

struct Appointment {
  Launch launch;
  Member self;
  Duration timeout{0};
  Duration settle{0};
  StoreMaker stores;
  std::shared_ptr<Store> group_store;  // of a process group that exists already; it replaces the venue
};

struct Meeting {
  Roll roll;
  std::string store_address;  // numeric; empty if no store was needed, or the group's was used
  std::string interface;      // the one that leads to the other processes; empty if that is not known
};

// Serves or finds the job's store, and calls the roll there. Throws a Refusal. After a success the store is
// served until the process ends, since the process group goes on to use it.
Meeting meet(Appointment appointment, Task::Context& context);

// Where MPI must spread the word: what rank 0 says, and what every rank makes of it.
std::string offer_venue(const Launch& launch, const Request& request, const Variables& variables);
void accept_venue(Launch& launch, const std::string& offer);

// The variables that point Gloo and NCCL to an interface, less those that the user or the site has set.
Variables::Map interface_variables(const Variables& variables, const std::string& interface);

std::string random_token();

}  // namespace cgx::environments
