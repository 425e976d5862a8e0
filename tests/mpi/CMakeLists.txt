if(NOT CGX_TESTS OR NOT TARGET cgx_mpi)
  return()
endif()

add_executable(mpi_transport_test transport_test.cpp)
target_link_libraries(mpi_transport_test PRIVATE cgx_base GTest::gmock GTest::gtest_main Threads::Threads)
target_compile_options(mpi_transport_test PRIVATE -O1)
add_dependencies(mpi_transport_test cgx_mpi)
add_dependencies(cgx_tests mpi_transport_test)
# The loader looks for the companion beside itself.
add_custom_command(TARGET mpi_transport_test POST_BUILD
  COMMAND "${CMAKE_COMMAND}" -E create_symlink "$<TARGET_FILE:cgx_mpi>" libcgx_mpi.so VERBATIM)

function(cgx_add_mpi_test name ranks fabric filter)
  add_test(NAME ${name} COMMAND "${MPIEXEC_EXECUTABLE}" -n ${ranks} $<TARGET_FILE:mpi_transport_test>
    --gtest_brief=1 "--gtest_filter=${filter}")
  set(environment
    OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
    PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe OMPI_MCA_hwloc_base_binding_policy=none
    OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,${fabric} OMPI_MCA_btl_tcp_if_include=lo
    ASAN_OPTIONS=detect_leaks=0) # Open MPI leaks
  set_tests_properties(${name} PROPERTIES TIMEOUT 120 ENVIRONMENT "${environment}")
endfunction()

cgx_add_mpi_test(mpi_over_shared_memory 3 vader "-*Huge*")
cgx_add_mpi_test(mpi_over_tcp 4 tcp "-*Huge*")
if(NOT CGX_SANITIZE)
  cgx_add_mpi_test(mpi_huge_message 2 vader "*Huge*")
endif()
