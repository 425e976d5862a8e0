#include "strategy/timing/report.h"

#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "ops/codec/settings.h"

namespace cgx::strategy {
namespace {

constexpr double kBackwardShareOfCompute = 2.0 / 3;
constexpr double kShareWorthChanging = 0.1;  // of a step

// Exact gradients would take longer by the difference of the two all-reduces, less what the backward pass
// would hide. That is the share which it hides now, for as long as it lasts.
double seconds_saved(const Breakdown::Seconds& mean, const Traffic& traffic) {
  const double exact = traffic.exact_seconds.value_or(0);
  if (traffic.trains_apart) return exact - mean.link;
  const double extra = exact - traffic.compressed_seconds;
  const double hidden = std::max(0.0, traffic.compressed_seconds - mean.link);
  const double room = std::max(0.0, kBackwardShareOfCompute * mean.compute - hidden);
  return extra - std::min(room, extra * hidden / traffic.compressed_seconds);
}

std::string cure_for_link(const Breakdown::Seconds& mean, const Traffic& traffic) {
  const GivenOptions& given = traffic.given;
  if (traffic.trains_apart) return "raise sync_every";
  if (given.sync_every > 1) return "lower sync_warmup";
  if (std::string cure = cure_for_exact_bytes(traffic.bytes); !cure.empty()) return cure;
  if (traffic.bytes.is_sharded)
    return "accumulate batches, or make shard_size no larger than the model needs";
  const bool is_exact = traffic.bits == codec::kExactBits;
  if (!is_exact && traffic.exact_seconds && seconds_saved(mean, traffic) < 0)
    return "pass bits=32, as the link is fast";
  if (!traffic.chooses_bits && traffic.bits > 2) return "pass bits=\"auto\"";
  if (is_exact || given.balance || mean.link < mean.busy())
    return "make the batch larger, or accumulate batches";
  return concat("pass sync_every=16", traffic.chooses_bits ? " and bits=2 in place of bits=\"auto\"" : "",
                ", so that the hosts exchange rarely");
}

std::string best_change(const Breakdown& breakdown, const Traffic& traffic) {
  const Breakdown::Seconds mean = breakdown.mean();
  const double held_up = breakdown.of(breakdown.slowest()).busy() - breakdown.typical().busy();
  const double largest = std::max({mean.data, mean.link, mean.wait, held_up});
  if (largest < kShareWorthChanging * mean.total()) return "nothing here, as a step is nearly all compute";
  if (largest == mean.link) return cure_for_link(mean, traffic);
  if (largest == mean.data) return "give the loader more workers, with num_workers";
  if (2 * held_up > mean.wait) return cure_for(breakdown, breakdown.slowest(), traffic.given);
  return "even out the batches' sizes, as the ranks take turns at being last";
}

}  // namespace

std::string describe_run(const Breakdown& breakdown, const Traffic& traffic) {
  const Breakdown::Seconds mean = breakdown.mean();
  const Breakdown::Seconds slowest = breakdown.of(breakdown.slowest());
  const auto share = [&](double seconds) { return concat(std::lround(100 * seconds / mean.total()), " %"); };
  std::string text =
      concat("cgx: a step took ", describe_seconds(mean.total()), ": ", share(mean.data), " data, ",
             share(mean.compute), " compute, ", share(mean.link), " link, ", share(mean.wait),
             " waiting for other ranks\n  slowest: ", breakdown.membership().describe(breakdown.slowest()),
             ", which worked for ", describe_seconds(slowest.busy()), " of it; the median rank for ",
             describe_seconds(breakdown.typical().busy()));
  if (traffic.exact_seconds) {
    const double saved = seconds_saved(mean, traffic);
    text += concat("\n  against exact gradients: ", describe_seconds(std::abs(saved)), " a step ",
                   saved < 0 ? "lost" : "saved", " (an estimate)");
  }
  return text + "\n  most worth trying: " + best_change(breakdown, traffic);
}

}  // namespace cgx::strategy
