#pragma once

// What the optimizer that updates a parameter makes of the codec's noise. docs/accuracy.md has the
// measurements.

#include <cstdint>
#include <string>
#include <string_view>

namespace cgx::strategy {

// Where several optimizers hold a parameter, or the ranks see different ones, the last of these stands.
enum class Update : std::uint8_t {
  kNone,         // no optimizer has been seen
  kElementwise,  // measured, and the default's bits are enough
  kUnknown,
  kMatrix,  // orthogonalised or preconditioned, which raises faint directions and the noise in them
};

struct Optimizer {
  Update update = Update::kNone;
  std::string name{};  // empty if only another rank has it
};

// `name` is that of the class that defines the optimizer's step.
Optimizer optimizer_named(std::string_view name);

// How many more bits than the default's its parameters get.
int extra_bits(Update update);

// About how many times the gradient's error counts in the update.
double error_gain(Update update);

// As in "Muon works on whole matrices, which magnifies noise". Empty if it needs no extra bits.
std::string reason_for_extra_bits(const Optimizer& optimizer);

}  // namespace cgx::strategy
