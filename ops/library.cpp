#include <torch/library.h>
#include <torch/version.h>

// Claims the namespace. Each part of the library adds its ops in a TORCH_LIBRARY_FRAGMENT beside its code.
TORCH_LIBRARY(cgx, library) {
  library.def("_torch_version", [] { return std::string(TORCH_VERSION); });
}
