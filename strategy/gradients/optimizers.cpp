#include "strategy/gradients/optimizers.h"

#include <algorithm>
#include <array>
#include <cctype>

namespace cgx::strategy {
namespace {

// Whole names, as a variant such as AdamMuon may do anything.
constexpr std::array<std::string_view, 6> kElementwise = {"adam",      "adamw", "sgd",
                                                          "adafactor", "lion",  "adamwschedulefree"};
// Parts of names, as in MuonWithAuxAdam and DistributedShampoo.
constexpr std::array<std::string_view, 6> kMatrix = {"muon", "shampoo", "soap", "kron", "psgd", "kfac"};

constexpr int kExtraBits = 2;

}  // namespace

Optimizer optimizer_named(std::string_view name) {
  std::string lower(name);
  for (char& letter : lower) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  Update update = Update::kUnknown;
  if (std::ranges::count(kElementwise, lower) > 0) update = Update::kElementwise;
  if (std::ranges::any_of(kMatrix, [&](auto part) { return lower.find(part) != std::string::npos; }))
    update = Update::kMatrix;
  return {update, std::string(name)};
}

int extra_bits(Update update) {
  return update >= Update::kUnknown ? kExtraBits : 0;
}

// Muon was measured to multiply it by 7 to 38. This is what the extra bits take back, as each divides by
// four.
double error_gain(Update update) {
  return update == Update::kMatrix ? 1 << 2 * kExtraBits : 1;
}

std::string reason_for_extra_bits(const Optimizer& optimizer) {
  if (extra_bits(optimizer.update) == 0) return "";
  return (optimizer.name.empty() ? "another rank's optimizer" : optimizer.name) +
         (optimizer.update == Update::kMatrix ? " works on whole matrices, which magnifies noise"
                                              : " has not been measured with fewer bits");
}

}  // namespace cgx::strategy
