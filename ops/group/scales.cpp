#include "ops/group/scales.h"

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <array>

#include "ops/codec/kernels.h"
#include "ops/group/gpu/kernel.h"
#include "ops/group/group.h"

namespace cgx::group {

void measure_scales(std::span<const codec::Matrix> matrices, const at::Tensor& values) {
  const codec::Dtype dtype = Group::dtype_of(values);
  if (values.is_cpu()) {
    for (const codec::Matrix& matrix : matrices)
      codec::measure_scales(*codec::supported_kernels().front(), matrix, dtype);
    return;
  }
  std::int64_t count = 0;
  for (const codec::Matrix& matrix : matrices) count += codec::scales::band_sum_count(matrix.scales);
  const c10::DeviceGuard guard(values.device());
  const at::Tensor band_sums =
      at::empty({count, sizeof(codec::scales::ColumnSums)}, values.options().dtype(at::kByte));
  driver_for(values.device().type())
      .measure_scales(matrices, dtype, static_cast<codec::scales::ColumnSums*>(band_sums.mutable_data_ptr()));
}

TORCH_LIBRARY_FRAGMENT(cgx, library) {
  // For tests and benchmarks.
  library.def("_measure_scales", [](const at::Tensor& matrix) {
    TORCH_CHECK_VALUE(matrix.dim() == 2 && matrix.numel() > 0 && matrix.is_contiguous() &&
                          Group::can_compress(matrix) && (matrix.is_cpu() || is_gpu(matrix.device().type())),
                      "Needs a contiguous matrix of floats on the CPU or a GPU");
    at::Tensor codes = at::empty({matrix.size(0) + matrix.size(1)}, matrix.options().dtype(at::kByte));
    const codec::Scales scales = {codes.mutable_data_ptr<std::uint8_t>(), matrix.size(0), matrix.size(1)};
    measure_scales(std::array{codec::Matrix{static_cast<std::byte*>(matrix.data_ptr()), scales}}, matrix);
    return codes;
  });
}

}  // namespace cgx::group
