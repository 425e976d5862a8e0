#pragma once

#include <dlfcn.h>

#include <filesystem>
#include <stdexcept>
#include <string>

namespace cgx {

// A companion is a library that lies beside ours and holds all the code that needs CUDA, or MPI. So the rest
// loads on a host that has neither. It exports one table of functions, and is never closed.
template <typename Table>
const Table& load_companion(const char* file, const char* table, const std::string& part,
                            const std::string& fix) {
  Dl_info core{};
  dladdr(reinterpret_cast<void*>(&load_companion<Table>), &core);
  const auto path = std::filesystem::path(core.dli_fname).replace_filename(file);
  if (!std::filesystem::exists(path)) {
    throw std::runtime_error("lightning-cgx was built without " + part + " (there is no " + path.string() +
                             "). " + fix);
  }
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (const void* found = library != nullptr ? dlsym(library, table) : nullptr)
    return *static_cast<const Table*>(found);
  throw std::runtime_error("lightning-cgx cannot load " + part + " (" + dlerror() + "). Give this host the " +
                           part + " that it was built with, by loading its module perhaps. Or: " + fix);
}

}  // namespace cgx
