#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <chrono>
#include <functional>
#include <optional>
#include <vector>

#include "ops/collective/reduction.h"
#include "ops/control/agreement.h"
#include "ops/group/staging.h"

namespace cgx::group {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// An exact operation, which an inner backend carries out.
struct Operation {
  control::Call call;
  c10d::OpType type = c10d::OpType::UNKNOWN;
  std::vector<at::Tensor> inputs{};
  std::vector<at::Tensor> outputs{};
  std::optional<c10d::ReduceOp> op{};
  std::chrono::milliseconds timeout = c10d::kUnsetTimeout;
  // May return null if it has finished by itself.
  std::function<WorkPtr(c10d::Backend&, Staging&)> issue{};
};

// An all-reduce by this project's own pipeline.
struct PipelinedOperation {
  control::Call call;
  at::Tensor tensor;
  collective::Reduction reduction;  // without its data
  bool over_mpi = false;
  std::chrono::milliseconds timeout = c10d::kUnsetTimeout;
};

// Runs a group's operations on the tensors of one kind of device. Timeouts are set by the time they get here.
class Engine {
 public:
  virtual ~Engine() = default;

  virtual WorkPtr run(Operation operation) = 0;
  virtual WorkPtr run(PipelinedOperation operation) = 0;

  // A send or a receive, which takes no place in the order of the collectives.
  virtual WorkPtr run_with(int peer, Operation operation) = 0;

  // Makes all present and future waits throw. Runs on the monitor's thread.
  virtual void abort() noexcept = 0;

  // Waits for all that has been started, and takes no more.
  virtual void finish() = 0;
};

}  // namespace cgx::group
