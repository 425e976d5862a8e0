# Defines the target cgx_torch from the torch that Python_EXECUTABLE imports. torch's own CMake package is
# not used: for a CUDA build of torch it demands the CUDA toolkit, which the core does not need.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_dir OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(cgx_torch INTERFACE)
target_include_directories(cgx_torch SYSTEM INTERFACE
  "${torch_dir}/include" "${torch_dir}/include/torch/csrc/api/include")
target_link_libraries(cgx_torch INTERFACE "${torch_dir}/lib/libtorch_cpu.so" "${torch_dir}/lib/libc10.so")
# Code that includes torch's headers is slow to optimise and never on a hot path.
target_compile_options(cgx_torch INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-O1>")
