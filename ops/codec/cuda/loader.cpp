#include <dlfcn.h>

#include <filesystem>
#include <stdexcept>
#include <string>

#include "ops/codec/cuda/driver.h"

namespace cgx::codec::cuda {
namespace {

[[noreturn]] void ask_to_rebuild(const std::string& cause) {
  throw std::runtime_error(
      "lightning-cgx cannot take CUDA tensors: " + cause +
      ". Rebuild it with nvcc on PATH and a CUDA build of torch installed:\n"
      "  CGX_CUDA=ON pip install --force-reinstall --no-deps --no-cache-dir <its source>");
}

const Driver& load_companion() {
  Dl_info core{};
  if (dladdr(reinterpret_cast<void*>(&load_companion), &core) == 0)
    ask_to_rebuild("it cannot find its own file");
  const auto path = std::filesystem::path(core.dli_fname).replace_filename("libcgx_cuda.so");
  if (!std::filesystem::exists(path))
    ask_to_rebuild("it was built without CUDA (there is no " + path.string() + ")");
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) ask_to_rebuild(dlerror());
  const void* driver = dlsym(library, "cgx_cuda_driver");
  if (driver == nullptr) ask_to_rebuild("libcgx_cuda.so is from another version");
  return *static_cast<const Driver*>(driver);
}

}  // namespace

const Driver& load_driver() {
  static const Driver& driver = load_companion();
  return driver;
}

}  // namespace cgx::codec::cuda
