# The target cgx_sanitized builds what the script `run` needs.
if(NOT CGX_TESTS OR NOT CGX_SANITIZE)
  return()
endif()

add_custom_target(cgx_sanitized)
add_dependencies(cgx_sanitized cgx_libraries emulated_gpu)
# Optimising torch's headers together with the checks would take minutes.
target_compile_options(cgx_torch INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-O0>")
# Otherwise a library that was loaded earlier could lend its unchecked copies of inline functions.
foreach(library IN ITEMS cgx cgx_core emulated_gpu)
  target_link_options(${library} PRIVATE LINKER:-Bsymbolic-functions)
endforeach()
if(CGX_SANITIZE STREQUAL "thread")
  add_library(timed_lock OBJECT timed_lock.cpp)
  target_link_libraries(cgx PRIVATE timed_lock)
  target_link_libraries(cgx_core PRIVATE timed_lock)
endif()
