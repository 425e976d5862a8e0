#pragma once

// The first lines of the summary: how many bytes compression saves, and why if that is few.

#include <string>

#include "strategy/options.h"

namespace cgx::strategy {

// What one rank sends in a step.
struct Bytes {
  double raw = 0;     // of gradients
  double packed = 0;  // the same, as they travel
  double exact = 0;   // beside them: DDP's buffers, or the weights that FSDP gathers
  bool is_sharded = false;
  bool is_one_host = false;
};

std::string describe_saving(const Bytes& bytes, const GivenOptions& given);

// If what is never compressed outweighs the gradients, these say so, and what to do. Otherwise they are
// empty.
std::string warning_about_exact_bytes(const Bytes& bytes);
std::string cure_for_exact_bytes(const Bytes& bytes);

}  // namespace cgx::strategy
