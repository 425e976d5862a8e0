#include "ops/group/measurement.h"

#include <algorithm>
#include <numeric>

namespace cgx::group {
namespace {

constexpr std::int64_t kGrowth = 5;
constexpr std::int64_t kFirstBytes = kBucketBytes / 625 + 1;

// A time that hardly grows is the link's latency, and one that leaps is a stall.
bool shows_rate(double before, double now) {
  return now > 0.6 * kGrowth * before && now < 1.4 * kGrowth * before;
}

}  // namespace

Measurement measure(std::int64_t most_bytes, double seconds_left, const Stopwatch& stopwatch) {
  most_bytes = std::clamp(most_bytes, kFirstBytes, kBucketBytes);
  Measurement before;
  bool with_exact = true;
  for (std::int64_t bytes = kFirstBytes;; bytes = std::min(most_bytes, kGrowth * bytes)) {
    const auto [exact, compressed] = stopwatch(bytes, with_exact);
    Measurement now{bytes, std::ranges::min(exact), std::ranges::min(compressed)};
    if (with_exact) {
      const double spent =
          std::reduce(exact.begin(), exact.end(), std::reduce(compressed.begin(), compressed.end()));
      seconds_left -= spent;
      with_exact = kGrowth * spent <= seconds_left || !shows_rate(before.exact_seconds, now.exact_seconds);
    } else {
      now.exact_seconds = before.exact_seconds * now.mebibytes() / before.mebibytes();
    }
    if (bytes == most_bytes || (!with_exact && shows_rate(before.compressed_seconds, now.compressed_seconds)))
      return now;
    before = now;
  }
}

}  // namespace cgx::group
