cmake_minimum_required(VERSION 3.22)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(lightning_cgx VERSION "${version}" LANGUAGES CXX)

option(CGX_UNITY "Parse torch's headers once: faster from scratch, slower after an edit" OFF)
set(CGX_OUTPUT_DIR "${PROJECT_SOURCE_DIR}/python_shim/lightning_cgx" CACHE PATH "Where the libraries go")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${CGX_OUTPUT_DIR}")
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
include_directories("${PROJECT_SOURCE_DIR}")

find_package(Threads REQUIRED)
include(cmake/relocatable.cmake)
include(cmake/switch.cmake)
include(cmake/testing.cmake)
include(cmake/torch.cmake)
include(cmake/cuda.cmake)

# The adapter, `cgx`, fits one release of torch. Each directory adds the files that need torch's headers to it.
add_library(cgx SHARED)
target_link_libraries(cgx PUBLIC cgx_core PRIVATE cgx_torch)
target_link_options(cgx PRIVATE LINKER:--no-undefined)
set_target_properties(cgx PROPERTIES
  OUTPUT_NAME "cgx_torch${CGX_TORCH_RELEASE}" UNITY_BUILD "${CGX_UNITY}" UNITY_BUILD_BATCH_SIZE 0)

# Adds sources to `cgx` that are compiled together, as each would spend a quarter of a minute on torch's headers.
function(cgx_add_torch_sources name)
  if(CGX_UNITY)
    target_sources(cgx PRIVATE ${ARGN})
  else()
    add_library(${name} OBJECT ${ARGN})
    set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
    target_link_libraries(${name} PRIVATE cgx_torch)
    target_link_libraries(cgx PRIVATE ${name})
  endif()
endfunction()

add_subdirectory(base)
add_subdirectory(environments)
add_subdirectory(ops)
add_subdirectory(strategy)

# The core has all the other files, and serves every adapter. The C++ tests link its parts singly.
add_library(cgx_core SHARED)
foreach(part IN ITEMS base codec collective control environments group_core shared_memory strategy_core)
  target_sources(cgx_core PRIVATE $<TARGET_OBJECTS:cgx_${part}>)
endforeach()
target_link_libraries(cgx_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(cgx_core PRIVATE LINKER:--no-undefined)

cgx_add_test_directories()
include(cmake/package.cmake)
