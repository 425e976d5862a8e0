// Apart from driver.cu, so that the tests can put in their own.

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>

namespace cgx::codec::cuda {

// By torch's stable C interface, so that one build of the kernels serves every release and CUDA version of
// it. A stream belongs to the driver, and so means the same to torch's CUDA runtime and to ours.
cudaStream_t current_stream() {
  using Getter = std::int32_t (*)(std::int32_t device, void** stream);
  static const auto get = [] {
    void* const torch = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* const found = torch != nullptr ? dlsym(torch, "aoti_torch_get_current_cuda_stream") : nullptr;
    if (found == nullptr) throw std::runtime_error("lightning-cgx's kernels need a CUDA build of torch");
    return reinterpret_cast<Getter>(found);
  }();
  constexpr std::int32_t kCurrentDevice = -1;
  void* stream = nullptr;
  if (get(kCurrentDevice, &stream) != 0) throw std::runtime_error("torch could not give its CUDA stream");
  return static_cast<cudaStream_t>(stream);
}

}  // namespace cgx::codec::cuda
