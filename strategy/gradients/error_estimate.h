#pragma once

// Turns what the probe read of one gradient into its error, as squared error over squared norm.

#include <array>
#include <cstdint>
#include <optional>

#include "ops/codec/sketch.h"

namespace cgx::strategy {

struct ProbeReading {
  static constexpr int kSketchSize = codec::sketch::kWidth;
  static constexpr int kSamples = codec::sketch::kSamples;

  struct Digest {
    std::array<float, kSketchSize> sketch;
    std::array<float, kSamples> samples;
  };

  Digest exact;
  Digest compressed;
  // The optimizer's second moments of the sampled values. All are zero if it keeps none.
  std::array<float, kSamples> moments;
};

struct ErrorEstimate {
  double error = 0;
  double weight = 0;  // in the mean over a model's parameters
};

// The error in the optimizer's update. SGD's is the gradient's own, and a parameter counts by its norm. Adam
// and its kin divide each value by the root of its second moment, so all values count alike, however small.
// A gradient that overflowed, or is zero, says nothing about the codec.
std::optional<ErrorEstimate> estimate_error(const ProbeReading& reading, std::int64_t numel);

// An error above this is far more than so many bits usually give, and enough to slow training down.
double harmful_error(std::int64_t bits);

}  // namespace cgx::strategy
