#pragma once

// Decides at which sizes to time the exact and the compressed all-reduce, and what to make of the times.

#include <array>
#include <cstdint>
#include <functional>

namespace cgx::group {

inline constexpr std::int64_t kBucketBytes = 25 << 20;  // DDP's default

// Of one all-reduce, on the slowest rank.
struct Measurement {
  std::int64_t bytes = 0;
  double exact_seconds = 0;
  double compressed_seconds = 0;

  double mebibytes() const { return static_cast<double>(bytes) / (1 << 20); }
};

// The seconds of each run at one size.
struct Runs {
  static constexpr int kCount = 3;
  std::array<double, kCount> exact{};
  std::array<double, kCount> compressed{};
};

// It must give all ranks the same times, so that all ask for the same sizes.
using Stopwatch = std::function<Runs(std::int64_t bytes, bool with_exact)>;

// The bucket grows fivefold, up to `most_bytes`, for as long as there is time. Beyond that, each of the two
// goes on until its time grows as the size does, since only such a time can be scaled to a larger bucket. The
// exact one gets there first, and is scaled from then on. The best run counts, as a lost packet only adds
// time.
Measurement measure(std::int64_t most_bytes, double seconds_left, const Stopwatch& stopwatch);

}  // namespace cgx::group
