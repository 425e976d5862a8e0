# The device that the Python tests of this directory load in the place of a GPU. They look for it beside the adapter.
if(NOT CGX_TESTS)
  return()
endif()

set(CGX_INSTALLED_LIBRARY "" CACHE FILEPATH "An adapter to build the emulated GPU for, instead of this build's")
set(library cgx)
if(CGX_INSTALLED_LIBRARY)
  set(library "${CGX_INSTALLED_LIBRARY}")
endif()

add_library(emulated_gpu MODULE EXCLUDE_FROM_ALL emulation/device.cpp emulation/nccl.cpp emulation/nvml.cpp
  emulation/streams.cpp)
set_target_properties(emulated_gpu PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(emulated_gpu PRIVATE "${library}" cgx_torch unoptimised)
# It is also NVML, for whoever asks for that by name once it is loaded.
target_link_options(emulated_gpu PRIVATE LINKER:-soname,libnvidia-ml.so.1)
add_dependencies(cgx_tests emulated_gpu)
