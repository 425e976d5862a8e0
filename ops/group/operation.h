#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <chrono>
#include <functional>
#include <optional>
#include <vector>

#include "ops/collective/reduction.h"
#include "ops/control/agreement.h"
#include "ops/group/carried.h"
#include "ops/group/route.h"
#include "ops/group/staging.h"

namespace cgx::group {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// An inner backend returns no work for a call that it has finished, or has queued on the current stream.
inline void wait_for(const WorkPtr& work) {
  if (work) work->wait();
}

// A call on its way from the group to an engine. The group fills in the route, and the timeout if it is
// unset.
struct Operation {
  control::Call call;
  c10d::OpType type = c10d::OpType::UNKNOWN;
  Tensors inputs{};
  Tensors outputs{};
  std::optional<c10d::ReduceOp> op{};
  std::chrono::milliseconds timeout = c10d::kUnsetTimeout;
  int peer = 0;  // of a send or a receive, or the root
  Route route{};

  // Unless the route is pipelined: makes the call on an inner backend, Gloo or NCCL. May return null if it
  // has finished by itself.
  std::function<WorkPtr(c10d::Backend&, Staging&)> issue{};
  // If it is: the all-reduce of `outputs[0]`, without its data.
  collective::Reduction reduction{};
  // In place of a route, for a small all-reduce or broadcast.
  std::optional<CarriedValues> carried{};

  Tensors tensors() const {
    Tensors all = inputs;
    all.insert(all.end(), outputs.begin(), outputs.end());
    return all;
  }
};

}  // namespace cgx::group
