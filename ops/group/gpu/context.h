#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <memory>
#include <string>

#include "ops/control/monitor.h"
#include "ops/group/config.h"
#include "ops/group/engine.h"

namespace cgx::group {

// What a group lends to the code for its GPU.
struct GpuContext {
  Config config;
  int world_size = 0;
  std::string nonce;
  c10::intrusive_ptr<c10d::Store> store;
  c10::intrusive_ptr<c10d::Backend> gloo;
  std::shared_ptr<control::Monitor> monitor;
  std::shared_ptr<Engine> host;
};

// An operation's inputs and outputs.
inline std::vector<at::Tensor> tensors_of(const Operation& operation) {
  std::vector<at::Tensor> tensors = operation.inputs;
  tensors.insert(tensors.end(), operation.outputs.begin(), operation.outputs.end());
  return tensors;
}

// A send or a receive.
struct Transfer {
  int peer = 0;
  Operation operation;
};

}  // namespace cgx::group
