#pragma once

// Every argument of the strategies, its range, and the combinations that are refused.

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace cgx::strategy {

// A value as the program gave it.
struct Argument {
  std::string name;
  std::string type;  // "None", "bool", "int", "float", "str", "Mapping", or any other
  std::string text;  // as Python shows it
  double number = 0;
};

// What the summary and the advice need to know of the arguments that are not about the codec.
struct GivenOptions {
  bool has_global_batch = false;
  bool balance = false;
  std::int64_t sync_every = 1;
  std::int64_t sync_warmup = 0;
};

struct WrongType : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// `facts` are what else is in use, such as "Fabric", "a sharded model" or "SyncBatchNorm". Throws WrongType
// or std::invalid_argument, with the value and the fix. Rules checks the values that are about the codec.
void check_options(const std::vector<Argument>& arguments, const std::vector<std::string>& facts);

}  // namespace cgx::strategy
