#include "strategy/step/metrics.h"

#include <cmath>

namespace cgx::strategy {

std::optional<double> reduce_metric(const Team::Replies& replies, const std::string& op) {
  Reading total;
  for (const std::optional<Blob>& reply : replies) {
    const auto [value, weight] = reply ? from_blob<Reading>(*reply) : Reading();
    if (weight == 0) continue;
    if (op == "mean" || op == "sum") {
      total.value += op == "mean" ? weight * value : value;
    } else if (total.weight == 0 || std::isnan(value) ||
               (op == "min" ? value < total.value : value > total.value)) {
      total.value = value;
    }
    total.weight += weight;
  }
  if (total.weight == 0) return std::nullopt;
  return op == "mean" ? total.value / total.weight : total.value;
}

}  // namespace cgx::strategy
