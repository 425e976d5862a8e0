#pragma once

// One launch for many tensors. A step is a type with `threads_for(item)`, and with `run(item, thread)`, which
// gets its thread's number among those of the item.

#include "ops/codec/cuda/group.cuh"

namespace cgx::codec::cuda {

// The argument of a launch. Each item takes whole blocks of threads.
template <typename Item, int Room>
struct Batch {
  static constexpr int kRoom = Room;

  int count;
  unsigned first_blocks[Room];
  Item items[Room];

  // Of the item that this thread works on.
  CGX_DEVICE int index() const {
    int low = 0;
    for (int high = count - 1; low < high;) {
      const int middle = (low + high + 1) / 2;
      if (first_blocks[middle] <= blockIdx.x) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

// Unless it is told that two blocks to a multiprocessor are enough, ptxas spills for some GPUs to fit in
// more.
template <typename Step, typename Items>
__global__ void __launch_bounds__(kLaunchBlockSize, 2) batch_kernel(const __grid_constant__ Items batch) {
  const int index = batch.index();
  Step::run(batch.items[index],
            std::int64_t{blockIdx.x - batch.first_blocks[index]} * kLaunchBlockSize + threadIdx.x);
}

}  // namespace cgx::codec::cuda
