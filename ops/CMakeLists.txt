target_sources(cgx PRIVATE library.cpp)
add_subdirectory(codec)
add_subdirectory(transport/mpi)
