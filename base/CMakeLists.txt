# What every part needs, and what needs nothing else: no torch, and no other directory of the project.
add_library(cgx_base STATIC gather.cpp socket.cpp text.cpp thread.cpp variables.cpp)
target_link_libraries(cgx_base PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(cgx_base PRIVATE -O1) # none of it is on the path of a tensor
set_target_properties(cgx_base PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
