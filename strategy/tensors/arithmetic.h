#pragma once

#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace cgx::strategy {

// The caller may run under autocast, or build a graph.
struct PlainArithmetic {
  at::NoGradGuard no_grad;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

// The same for tensors that are kept, and so must not be made in the inference mode of a validation.
struct LastingArithmetic {
  c10::InferenceMode no_inference{false};
  PlainArithmetic plain;
};

}  // namespace cgx::strategy
