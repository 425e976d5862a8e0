#pragma once

#include <optional>
#include <string>

#include "strategy/gradients/saving.h"
#include "strategy/timing/breakdown.h"

namespace cgx::strategy {

// What a run has sent, beside its times.
struct Traffic {
  int bits = 0;
  bool chooses_bits = false;
  bool trains_apart = false;
  Bytes bytes{};
  GivenOptions given{};
  // What an all-reduce of one step's gradients takes by itself, if that has been timed.
  std::optional<double> exact_seconds{};
  double compressed_seconds = 0;
};

// The lines at the end of a fit: where the time went, what compression saved, and what to try.
std::string describe_run(const Breakdown& breakdown, const Traffic& traffic);

}  // namespace cgx::strategy
