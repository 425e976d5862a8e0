# Makes the libraries fit to be installed anywhere.

# Python loads torch's libraries before ours, so no path of the build's torch is kept.
set_target_properties(cgx PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN;$ORIGIN/../torch/lib")

add_custom_target(cgx_libraries)
add_dependencies(cgx_libraries cgx)
set(companions "")
foreach(companion IN ITEMS cuda mpi)
  if(TARGET cgx_${companion})
    add_dependencies(cgx_libraries cgx_${companion})
    list(APPEND companions "\"${companion}\"")
  else()
    file(REMOVE "${CGX_OUTPUT_DIR}/libcgx_${companion}.so") # an earlier build's, which would still be loaded
  endif()
endforeach()
list(JOIN companions ", " companions)

# Earlier builds' adapters for other releases would not follow the core as it changes.
file(GLOB stale "${CGX_OUTPUT_DIR}/libcgx_torch*.so")
list(REMOVE_ITEM stale "${CGX_OUTPUT_DIR}/libcgx_torch${CGX_TORCH_RELEASE}.so")
file(REMOVE "${CGX_OUTPUT_DIR}/libcgx.so" ${stale})

# The adapter as one file, which an installation keeps in order to build it for another release.
get_target_property(sources cgx SOURCES)
list(TRANSFORM sources APPEND "\"\n")
list(JOIN sources "#include \"" includes)
string(REPLACE "${PROJECT_SOURCE_DIR}/" "" includes "#include \"${includes}")
file(WRITE "${PROJECT_BINARY_DIR}/adapter.cpp" "${includes}")

# The shim reads this record before it loads the library. It is put in place by a successful link alone.
set(record "${PROJECT_BINARY_DIR}/_build.json")
file(CONFIGURE OUTPUT "${record}" CONTENT [=[{
  "version": "@PROJECT_VERSION@",
  "compiler": "@CMAKE_CXX_COMPILER_ID@ @CMAKE_CXX_COMPILER_VERSION@",
  "cuda_compiler": "@CMAKE_CUDA_COMPILER_VERSION@",
  "companions": [@companions@]
}
]=] @ONLY)
set_property(TARGET cgx APPEND PROPERTY LINK_DEPENDS "${record}")
add_custom_command(TARGET cgx POST_BUILD COMMAND "${CMAKE_COMMAND}" -E copy "${record}" "${CGX_OUTPUT_DIR}" VERBATIM)
