#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "strategy/gradients/bit_chooser.h"
#include "strategy/gradients/rules.h"
#include "strategy/gradients/statistics.h"
#include "strategy/options.h"
#include "strategy/timing/account.h"

namespace cgx::strategy {

// What the models of one run share. Fabric may have several.
struct Run {
  Rules rules;
  bool asks_for_mpi = false;
  bool chooses_bits = false;
  GivenOptions given{};
  std::shared_ptr<Statistics> statistics = std::make_shared<Statistics>();
  std::vector<std::string> names{};  // all that a pattern could match
  int models = 0;
  std::int64_t step = 0;  // the trainer's
  std::int64_t step_changes = 0;
  bool ignores_steps = false;  // as ranks take different numbers of them under join()
  // These come with the first model, and count its steps.
  std::shared_ptr<Account> account{};
  std::shared_ptr<BitChooser> chooser{};
};

}  // namespace cgx::strategy
