#pragma once

#include <optional>
#include <string>
#include <tuple>

#include "strategy/step/team.h"

namespace cgx::strategy {

// One rank's value of a synced metric. With a weight of 0 it is left out.
struct Reading {
  double value = 0;
  double weight = 0;

  auto fields() { return std::tie(value, weight); }
};

// Reduces the readings of the ranks that have one. `op` is "mean", "sum", "min" or "max".
std::optional<double> reduce_metric(const Team::Replies& replies, const std::string& op);

}  // namespace cgx::strategy
