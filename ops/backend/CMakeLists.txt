add_subdirectory(control)

# The parts that need no torch, which the C++ tests link.
add_library(cgx_backend_core STATIC callback_pool.cpp host_pipelines.cpp variables.cpp worker.cpp)
target_link_libraries(cgx_backend_core PUBLIC cgx_collective cgx_control cgx_mpi_loader cgx_shared_memory)

set(adapter backend.cpp bindings.cpp description.cpp group.cpp host_engine.cpp registry.cpp staging.cpp
  torch_cgx_hook.cpp torch_cgx_mode.cpp work.cpp ../transport/gloo.cpp)
# The GPU's engine needs no CUDA headers, so it shares these files' one pass over torch's.
list(APPEND adapter cuda/gpu_engine.cpp cuda/gpu_pipeline.cpp cuda/gpu_work.cpp cuda/kernel.cpp cuda/marker.cpp
  cuda/nccl.cpp cuda/nccl_engine.cpp cuda/nccl_transport.cpp cuda/staged_engine.cpp cuda/transfer_watch.cpp)
cgx_add_torch_sources(cgx_backend ${adapter})
target_link_libraries(cgx PRIVATE cgx_backend_core)
