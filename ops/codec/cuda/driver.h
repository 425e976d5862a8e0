#pragma once

// All that the core library asks of CUDA itself. The code is in the companion, libcgx_cuda.so, which lies
// beside the core and is loaded by the first CUDA tensor. This header needs neither torch nor CUDA.

#include <functional>
#include <span>
#include <string>

#include "base/companion.h"
#include "ops/codec/scales.h"
#include "ops/codec/sketch.h"

namespace cgx::codec::cuda {

// The caller makes its GPU the current device first. Kernels are queued on torch's current stream. All of
// these throw std::runtime_error.
struct Driver {
  // codec::combine, with the same result bit for bit. Packed pieces must start on multiples of 4 bytes. It
  // allocates nothing, and makes one launch for every `pieces_per_launch` (job.h).
  void (*combine)(std::span<const Piece> pieces, Dtype dtype, std::span<const Source> sources, float divisor,
                  const Destination& destination);

  // codec::measure_scales, in three launches for every 64 matrices. `band_sums` is scratch memory, with room
  // for each matrix's `band_sum_count`.
  void (*measure_scales)(std::span<const Matrix> matrices, Dtype dtype, scales::ColumnSums* band_sums);

  // codec::write_sketches, in two launches for every 320 series. `stretch_sums` is scratch memory, with room
  // for their `stretch_sum_count`.
  void (*write_sketches)(std::span<const Series> all, std::uint64_t seed, float* sums, float* stretch_sums);

  // codec::write_samples, in one launch for every 320 series.
  void (*write_samples)(std::span<const Series> all, std::uint64_t shift, float* samples);

  // Whether torch's current stream is being captured into a CUDA graph.
  bool (*is_capturing)();

  // Runs `queries` of events, which would otherwise spoil a capture that another thread has begun.
  void (*beside_captures)(const std::function<void()>& queries);

  // As in "0000:3B:00.0". `device` counts the GPUs that this process can see.
  std::string (*pci_bus_id)(int device);
};

// Throws std::runtime_error if the companion was not built or does not load.
inline const Driver& load_driver() {
  static const auto& driver = load_companion<Driver>(
      "libcgx_cuda.so", "cgx_cuda_driver", "CUDA",
      "Install its wheel, or build it again with a CUDA build of torch installed:\n"
      "  CGX_CUDA=ON pip install --force-reinstall --no-deps --no-cache-dir <its source>");
  return driver;
}

// What the companion exports.
extern "C" const Driver cgx_cuda_driver;

}  // namespace cgx::codec::cuda
