#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ops/codec/settings.h"
#include "strategy/gradients/optimizers.h"

namespace cgx::strategy {

// A parameter's name as it is without torch.compile, which wraps modules.
std::string plain_name(std::string name);

// Decides how each parameter's gradient is packed. Bad arguments throw std::invalid_argument.
class Rules {
 public:
  static constexpr int kDefaultBits = 4;

  struct Arguments {
    std::optional<std::int64_t> bits;
    std::string codec;
    std::optional<std::int64_t> block_size;
    std::int64_t layer_min_size = 0;
    std::vector<std::string> patterns;
    std::vector<std::int64_t> pattern_bits;
    bool chooses_bits = false;  // bits="auto"
  };

  // Absent arguments come from the CGX_ variables, and then from the defaults.
  explicit Rules(const Arguments& arguments);

  // The first pattern that matches wins, even for a parameter that is small or 1-D. A tied parameter has
  // several names, and any of them will do. Bits that the user has given stand under any optimizer.
  codec::Settings settings_for(const std::vector<std::string>& names, std::int64_t dimensions,
                               std::int64_t numel, Update update) const;

  // For the parameters that no rule or optimizer singles out.
  const codec::Settings& usual() const { return default_; }
  void set_bits(std::int64_t bits);

  // Refuses a pattern that matches none of the model's parameters.
  void check_patterns(const std::vector<std::string>& names) const;

 private:
  struct Rule {
    std::string pattern;
    codec::Settings settings;
  };

  std::string codec_;
  std::optional<std::int64_t> block_size_;
  codec::Settings default_;
  bool follows_optimizers_ = false;
  std::int64_t layer_min_size_;
  std::vector<Rule> rules_;
};

}  // namespace cgx::strategy
