#include "strategy/gradients/error_estimate.h"

#include <cmath>

namespace cgx::strategy {
namespace {

// The share of its second moment that a value's own step supplies. It lies between the usual 1 - beta2.
constexpr double kOwnShare = 0.02;

// Where a gradient is mostly zero, or a few values outweigh the rest, the samples prove nothing.
constexpr double kFewestEffectiveSamples = 16;

double square(double value) {
  return value * value;
}

std::optional<double> adaptive_error(const ProbeReading& reading) {
  const auto& [exact, compressed, moments] = reading;
  double squares = 0;
  double total_moment = 0;
  for (int i = 0; i < ProbeReading::kSamples; ++i) {
    squares += square(compressed.samples[i]);
    total_moment += moments[i];
  }
  // Only the moments' ratios count: the gradient is yet to be unscaled and clipped, and they may be biased.
  const double gain = squares / total_moment;
  if (!std::isfinite(gain)) return std::nullopt;

  double noise = 0;
  double signal = 0;
  double squared_shares = 0;
  for (int i = 0; i < ProbeReading::kSamples; ++i) {
    const double own_signal = square(exact.samples[i]);
    const double own_noise = square(static_cast<double>(compressed.samples[i]) - exact.samples[i]);
    const double moment = gain * moments[i] + kOwnShare * (own_signal + own_noise);
    if (moment == 0) continue;
    noise += own_noise / moment;
    signal += own_signal / moment;
    squared_shares += square((own_signal + own_noise) / moment);
  }
  const bool is_sound = signal > 0 && square(noise + signal) >= kFewestEffectiveSamples * squared_shares;
  return is_sound ? std::optional(noise / signal) : std::nullopt;
}

}  // namespace

std::optional<ErrorEstimate> estimate_error(const ProbeReading& reading, std::int64_t numel) {
  double noise = 0;
  double signal = 0;
  for (int i = 0; i < ProbeReading::kSketchSize; ++i) {
    noise += square(static_cast<double>(reading.compressed.sketch[i]) - reading.exact.sketch[i]);
    signal += square(reading.exact.sketch[i]);
  }
  if (!std::isfinite(noise + signal) || signal == 0) return std::nullopt;
  if (reading.moments == decltype(reading.moments){}) return ErrorEstimate{noise / signal, signal};
  return ErrorEstimate{adaptive_error(reading).value_or(noise / signal), static_cast<double>(numel)};
}

double harmful_error(std::int64_t bits) {
  return 0.25 + std::ldexp(12, static_cast<int>(-2 * bits));
}

}  // namespace cgx::strategy
