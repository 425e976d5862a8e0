#pragma once

#include <string>
#include <vector>

#include "environments/launch.h"
#include "environments/layout.h"

namespace cgx::environments {

// The GPUs as the Trainer sees them. The lists are empty on the CPU.
struct Devices {
  std::vector<std::string> uuids;            // an entry per visible GPU; empty where the driver was not asked
  std::vector<int> chosen;                   // the indices that `devices` stands for
  std::vector<std::int64_t> nccl_version{};  // as in {2, 28, 9}; empty without NCCL
};

// What this process has to report at the roll call, be it a problem.
Report make_report(const Launch& launch, const Request& request, const Variables& variables,
                   const Devices& devices);

// What rank 0 prints once the roll has been called.
std::string describe(const Launch& launch, const Request& request, const JobLayout& layout);

// A warning of the GPUs that a rank sees and no rank has taken, or nothing if there are none.
std::string describe_idle_gpus(const Launch& launch, const JobLayout& layout);

}  // namespace cgx::environments
