# The parts that need no torch, which the C++ tests link.
add_library(cgx_group_core STATIC callback_pool.cpp config.cpp measurement.cpp pipelines.cpp route.cpp worker.cpp)
target_compile_options(cgx_group_core PRIVATE -O1) # none of it touches a value
set_target_properties(cgx_group_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(cgx_group_core PUBLIC cgx_collective cgx_control cgx_shared_memory)

# The GPU's engine needs no CUDA headers, so it shares the other files' one pass over torch's.
cgx_add_torch_sources(cgx_group
  carried.cpp description.cpp group.cpp host_engine.cpp registry.cpp rehearsal.cpp scales.cpp staging.cpp work.cpp
  ../transport/gloo.cpp
  gpu/gpu_engine.cpp gpu/gpu_device.cpp gpu/gpu_work.cpp gpu/kernel.cpp gpu/nccl.cpp gpu/nccl_engine.cpp
  gpu/nccl_transport.cpp gpu/nvlink.cpp gpu/stream_event.cpp)
