# Defines the target cgx_torch, and CGX_TORCH_RELEASE and CGX_TORCH_CUDA (a version, or empty),
# from the torch package in CGX_TORCH_DIR: by default the one that Python_EXECUTABLE imports.
# torch's own CMake package is not used: for a CUDA build of torch it demands the CUDA toolkit, which the adapter
# does not need.
if(NOT CGX_TORCH_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import importlib.util as u; print(*u.find_spec('torch').submodule_search_locations)"
    OUTPUT_VARIABLE CGX_TORCH_DIR OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT CGX_TORCH_DIR)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no torch. Install it, or name another Python in Python_EXECUTABLE.")
  endif()
endif()

file(READ "${CGX_TORCH_DIR}/version.py" torch_versions)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${CGX_TORCH_DIR}/version.py")
string(REGEX MATCH "\n__version__ = ['\"]([^'\"]+)" line "\n${torch_versions}")
set(CGX_TORCH_VERSION "${CMAKE_MATCH_1}")
# Builds of a pre-release may differ only in the commit after the "+", so they keep it.
string(REGEX REPLACE "^([0-9.]+)\\+.*" "\\1" CGX_TORCH_RELEASE "${CGX_TORCH_VERSION}")
string(REGEX MATCH "\ncuda[^=\n]*= ['\"]([0-9.]+)" line "${torch_versions}")
set(CGX_TORCH_CUDA "${CMAKE_MATCH_1}")
if(CGX_TORCH_VERSION VERSION_LESS 2.7)
  message(FATAL_ERROR "lightning-cgx needs torch 2.7 or newer, and ${CGX_TORCH_DIR} is ${CGX_TORCH_VERSION}")
endif()
message(STATUS "Building for torch ${CGX_TORCH_VERSION} in ${CGX_TORCH_DIR}")

# A wheel has lib/ and include/ inside the package. Conda has them in its prefix, and links to the libraries.
file(REAL_PATH "${CGX_TORCH_DIR}/lib/libtorch_cpu.so" torch_library)
cmake_path(GET torch_library PARENT_PATH torch_lib_dir)
find_path(torch_include_dir torch/library.h
  PATHS "${CGX_TORCH_DIR}/include" "${torch_lib_dir}/../include" NO_DEFAULT_PATH NO_CACHE REQUIRED)

add_library(cgx_torch INTERFACE)
target_include_directories(cgx_torch SYSTEM INTERFACE
  "${torch_include_dir}" "${torch_include_dir}/torch/csrc/api/include")
target_link_libraries(cgx_torch INTERFACE "${torch_lib_dir}/libtorch_cpu.so" "${torch_lib_dir}/libc10.so")
# Code that includes torch's headers is slow to optimise and never on a hot path.
target_compile_options(cgx_torch INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-O1>")
# Makes another torch in the same place recompile everything, whatever the dates of its headers.
string(MD5 torch_fingerprint "${torch_versions}")
target_compile_definitions(cgx_torch INTERFACE "CGX_TORCH_FINGERPRINT=${torch_fingerprint}")
