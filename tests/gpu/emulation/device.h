#pragma once

#include <ATen/ATen.h>

#include "tests/gpu/emulation/streams.h"

namespace emulated {

StreamId current_stream();

// The same memory as a CPU tensor, which does not keep it alive: neither does a kernel.
at::Tensor on_host(const at::Tensor& tensor);

// Keeps the allocator from reusing the tensor's memory in the order of the stream that allocated it.
void keep_memory(const at::Tensor& tensor);

}  // namespace emulated
