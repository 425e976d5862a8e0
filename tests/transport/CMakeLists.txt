cgx_add_test(shared_memory_test SOURCES shared_memory_test.cpp LIBRARIES cgx_shared_memory THREADED)

# Python loads this one, and would need a sanitizer preloaded. tests/sanitizers covers Gloo in that way.
if(CGX_TESTS AND Python_EXECUTABLE AND NOT CGX_SANITIZE)
  add_library(gloo_test MODULE gloo_test.cpp)
  target_link_libraries(gloo_test PRIVATE cgx cgx_torch unoptimised GTest::gtest Threads::Threads)
  set_target_properties(gloo_test PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
  add_dependencies(cgx_tests gloo_test)
  add_test(NAME gloo_test
    COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_SOURCE_DIR}/run_gloo_test.py" $<TARGET_FILE:gloo_test>)
  set_tests_properties(gloo_test PROPERTIES TIMEOUT 120)
endif()
