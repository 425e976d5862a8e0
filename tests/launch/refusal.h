#pragma once

#include <string>

#include "base/variables.h"

namespace cgx::environments {

// The message with which `call` refuses, or "accepted".
template <typename Call>
std::string refusal_of(const Call& call) {
  try {
    call();
  } catch (const Refusal& refusal) {
    return refusal.what();
  }
  return "accepted";
}

}  // namespace cgx::environments
