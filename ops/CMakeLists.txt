target_sources(cgx PRIVATE library.cpp)
