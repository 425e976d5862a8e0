#pragma once

// The collectives' lists of tensors, and the list forms that an inner backend lacks.

#include <vector>

#include "ops/group/operation.h"

namespace cgx::adapter {

using group::Staging;
using group::Tensors;
using group::WorkPtr;
using TensorLists = std::vector<Tensors>;

inline Tensors joined(const TensorLists& lists) {
  Tensors all;
  for (const Tensors& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

// Gloo cuts a whole along its first dimension, and so refuses parts that are stacked.
inline Tensors flattened(const Tensors& staged) {
  return c10::fmap(staged, [](const at::Tensor& tensor) { return tensor.view(-1); });
}

inline std::vector<std::int64_t> sizes_of(const Tensors& tensors) {
  return c10::fmap(tensors, [](const at::Tensor& tensor) { return tensor.numel(); });
}

// Gloo's own all-to-all of lists needs tensors of one shape.
inline void exchange_lists(c10d::Backend& gloo, const Tensors& outputs, const Tensors& inputs) {
  std::vector<std::int64_t> sent = sizes_of(inputs);
  std::vector<std::int64_t> expected = sizes_of(outputs);
  at::Tensor input = at::cat(inputs);
  at::Tensor output = input.new_empty({c10::sum_integers(expected)});
  const Tensors parts = output.split_with_sizes(expected);
  gloo.alltoall_base(output, input, expected, sent)->wait();  // moves from the sizes
  for (std::size_t i = 0; i < parts.size(); ++i) outputs[i].copy_(parts[i]);
}

// torch's NCCL backends lack this form, or lay it out differently from Gloo.
inline WorkPtr gather_each(c10d::Backend& nccl, const TensorLists& outputs, const Tensors& inputs,
                           const c10d::AllgatherOptions& options) {
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    TensorLists to = {c10::fmap(outputs, [i](const Tensors& of_rank) { return of_rank.at(i); })};
    Tensors from = {inputs[i]};
    group::wait_for(nccl.allgather(to, from, options));
  }
  return nullptr;
}

}  // namespace cgx::adapter
