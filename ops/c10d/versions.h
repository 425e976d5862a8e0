#pragma once

// All that differs between the releases of torch that we build for.

#include <torch/version.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#define CGX_TORCH_AT_LEAST(major, minor) \
  (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= (major)*100 + (minor))

// For the methods of Backend and Work that torch 2.9 added.
#if CGX_TORCH_AT_LEAST(2, 9)
#define CGX_OVERRIDE_FROM_2_9 override
#else
#define CGX_OVERRIDE_FROM_2_9
#endif

namespace cgx::versions {

// Whether the TCPStore's default server can take over a socket that listens already.
inline constexpr bool kLibuvTakesListeners = CGX_TORCH_AT_LEAST(2, 8);

// Before torch 2.8 NCCL always runs on a stream of its own, which the wait for its work joins.
template <typename Options>
void set_async(Options& options, bool is_async) {
  if constexpr (requires { options.asyncOp; }) options.asyncOp = is_async;
}

// Before torch 2.9 Gloo's flat forms sum, whatever op they are given. Before 2.8 it lacks the one with a
// list.
inline bool can_reduce_scatter(const c10d::Backend& backend) {
  return CGX_TORCH_AT_LEAST(2, 9) || backend.getBackendName() != "gloo";
}

inline c10::intrusive_ptr<c10d::Work> reduce_scatter(c10d::Backend& backend, std::vector<at::Tensor>& outputs,
                                                     std::vector<std::vector<at::Tensor>>& inputs,
                                                     const c10d::ReduceScatterOptions& options) {
  if (can_reduce_scatter(backend)) return backend.reduce_scatter(outputs, inputs, options);
  for (int rank = 0; rank < backend.getSize(); ++rank) {
    std::vector<at::Tensor> part = {inputs[0][rank].clone()};
    backend.allreduce(part, {.reduceOp = options.reduceOp})->wait();
    if (rank == backend.getRank()) outputs[0].copy_(part[0]);
  }
  return nullptr;
}

inline c10::intrusive_ptr<c10d::Work> reduce_scatter_flat(c10d::Backend& backend,
                                                          std::vector<at::Tensor> outputs,
                                                          std::vector<at::Tensor> inputs,
                                                          const c10d::ReduceScatterOptions& options) {
  if (can_reduce_scatter(backend)) {
    return inputs.size() == 1 ? backend._reduce_scatter_base(outputs[0], inputs[0], options)
                              : backend.reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    std::vector<at::Tensor> output = {outputs[i]};
    std::vector<std::vector<at::Tensor>> parts = {inputs[i].tensor_split(backend.getSize())};
    reduce_scatter(backend, output, parts, options);
  }
  return nullptr;
}

#if CGX_TORCH_AT_LEAST(2, 9)

inline constexpr bool kTimeoutsCanChange = true;

inline void set_timeout(c10d::Backend& backend, std::chrono::milliseconds timeout) {
  backend.setTimeout(timeout);
}

inline std::string name_in(const c10d::Backend::Options& options) {
  return options.group_name;
}

inline c10::intrusive_ptr<c10d::Store> store_of(const c10d::ProcessGroup& group) {
  return group.getStore();
}

inline c10::intrusive_ptr<c10d::Store> clone_tcp_store(c10d::Store& store) {
  return store.clone();
}

#else

// A backend keeps the timeout that it was made with, so it must be made with one that never runs out.
inline constexpr bool kTimeoutsCanChange = false;

inline void set_timeout(c10d::Backend& /*backend*/, std::chrono::milliseconds /*timeout*/) {}

inline std::string name_in(const c10d::Backend::Options& /*options*/) {
  TORCH_CHECK(false, "splitting a cgx group needs torch 2.9 or newer. Use new_group");
}

// This and the next read a protected member, which a derived class may name.
inline c10::intrusive_ptr<c10d::Store> store_of(const c10d::ProcessGroup& group) {
  struct Access : c10d::ProcessGroup {
    using ProcessGroup::store_;
  };
  return group.*&Access::store_;
}

// `store` is a TCPStore under any number of prefixes.
inline c10::intrusive_ptr<c10d::Store> clone_tcp_store(c10d::Store& store) {
  struct Access : c10d::PrefixStore {
    using PrefixStore::prefix_;
  };
  if (auto* const outer = dynamic_cast<c10d::PrefixStore*>(&store)) {
    return c10::make_intrusive<c10d::PrefixStore>(outer->*&Access::prefix_,
                                                  clone_tcp_store(*outer->getUnderlyingStore()));
  }
  const auto& tcp = dynamic_cast<c10d::TCPStore&>(store);
  return c10::make_intrusive<c10d::TCPStore>(tcp.getHost(),
                                             c10d::TCPStoreOptions{.port = tcp.getPort(),
                                                                   .waitWorkers = false,
                                                                   .timeout = tcp.getTimeout(),
                                                                   .useLibUV = tcp.isLibUvBackend()});
}

#endif

}  // namespace cgx::versions
