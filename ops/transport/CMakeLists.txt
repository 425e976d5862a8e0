add_library(cgx_shared_memory STATIC shared_memory.cpp)
target_link_libraries(cgx_shared_memory PUBLIC rt)

add_subdirectory(mpi)
