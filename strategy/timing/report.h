#pragma once

#include <optional>
#include <string>

#include "strategy/timing/breakdown.h"

namespace cgx::strategy {

// What a run has sent, beside its times.
struct Traffic {
  int bits = 0;
  bool is_sharded = false;
  bool chooses_bits = false;
  bool trains_apart = false;
  bool buffers_outweigh_gradients = false;
  // What an all-reduce of one step's gradients takes by itself, if that has been timed.
  std::optional<double> exact_seconds{};
  double compressed_seconds = 0;
};

inline constexpr const char* kCureForBuffers = "pass broadcast_buffers=False, if the buffers never change";

// The lines at the end of a fit: where the time went, what compression saved, and what to try.
std::string describe_run(const Breakdown& breakdown, const Traffic& traffic);

}  // namespace cgx::strategy
