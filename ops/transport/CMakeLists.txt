add_library(cgx_shared_memory STATIC descriptor.cpp shared_memory.cpp)
set_target_properties(cgx_shared_memory PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

add_subdirectory(mpi)
