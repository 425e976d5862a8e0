#include "ops/group/scales.h"

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>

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

}  // namespace cgx::group
