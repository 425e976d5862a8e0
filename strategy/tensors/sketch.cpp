#include "strategy/tensors/sketch.h"

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>

#include "ops/group/gpu/kernel.h"
#include "ops/group/group.h"

namespace cgx::strategy {
namespace {

// What the kernels cannot read as it is, such as a batch of bytes, is converted this many values at a time.
constexpr std::int64_t kMostConverted = 1 << 20;

bool has_plain_values(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_meta() &&
         !tensor.is_quantized() && !tensor.key_set().has(c10::DispatchKey::Python);
}

bool kernels_can_read(const at::Tensor& tensor, const at::Device& device) {
  return has_plain_values(tensor) && group::Group::can_compress(tensor) && tensor.device() == device &&
         tensor.is_non_overlapping_and_dense() && !tensor.is_neg();
}

// Empty unless the kernels can read it.
codec::Series series_of(const at::Tensor& tensor, const at::Device& device) {
  if (!kernels_can_read(tensor, device)) return {};
  return {static_cast<const std::byte*>(tensor.const_data_ptr()), tensor.numel(),
          group::Group::dtype_of(tensor)};
}

at::Tensor flattened(const at::Tensor& tensor) {
  const at::Tensor real = tensor.is_complex() ? at::view_as_real(tensor.resolve_conj()) : tensor;
  return real.is_non_overlapping_and_dense() ? real.as_strided({real.numel()}, {1})
                                             : real.contiguous().view(-1);
}

at::Tensor converted(const at::Tensor& values, const at::Device& device) {
  return values.to(device, at::kFloat).resolve_neg();
}

at::Tensor floats_on(const at::Device& device, at::IntArrayRef sizes) {
  TORCH_CHECK_VALUE(device.is_cpu() || group::is_gpu(device.type()),
                    "cgx takes CPU and CUDA tensors, but the model is on ", device);
  return at::empty(sizes, at::TensorOptions(device).dtype(at::kFloat));
}

at::Tensor sketch_series(const std::vector<codec::Series>& all, std::uint64_t seed,
                         const at::Device& device) {
  at::Tensor sums = floats_on(device, {std::ssize(all), codec::sketch::kWidth});
  if (device.is_cpu()) {
    codec::write_sketches(all, seed, sums.mutable_data_ptr<float>());
    return sums;
  }
  const c10::DeviceGuard guard(device);
  const at::Tensor scratch = floats_on(device, {codec::sketch::stretch_sum_count(all)});
  group::driver_for(device.type())
      .write_sketches(all, seed, sums.mutable_data_ptr<float>(), scratch.mutable_data_ptr<float>());
  return sums;
}

}  // namespace

at::Tensor sketches_of(const std::vector<at::Tensor>& tensors, const at::Device& device) {
  at::Tensor sketches = sketch_series(
      c10::fmap(tensors, [&](const at::Tensor& each) { return series_of(each, device); }), 0, device);
  for (std::int64_t row = 0; row < std::ssize(tensors); ++row) {
    if (!has_plain_values(tensors[row]) || kernels_can_read(tensors[row], device)) continue;
    const at::Tensor values = flattened(tensors[row]);
    for (std::int64_t begin = 0; begin < values.numel(); begin += kMostConverted) {
      const at::Tensor part = converted(values.slice(0, begin, begin + kMostConverted), device);
      sketches.narrow(0, row, 1).add_(sketch_series({series_of(part, device)}, begin, device));
    }
  }
  return sketches;
}

at::Tensor samples_of(const std::vector<at::Tensor>& tensors, std::uint64_t shift, const at::Device& device) {
  const std::vector<at::Tensor> readable = c10::fmap(tensors, [&](const at::Tensor& each) {
    return has_plain_values(each) && !kernels_can_read(each, device) ? converted(flattened(each), device)
                                                                     : each;
  });
  const auto all = c10::fmap(readable, [&](const at::Tensor& each) { return series_of(each, device); });
  at::Tensor samples = floats_on(device, {std::ssize(all), codec::sketch::kSamples});
  const c10::DeviceGuard guard(device);
  const auto write = device.is_cpu() ? codec::write_samples : group::driver_for(device.type()).write_samples;
  write(all, shift, samples.mutable_data_ptr<float>());
  return samples;
}

}  // namespace cgx::strategy
