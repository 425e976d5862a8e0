cgx_add_test(launch_test
  SOURCES launchers_test.cpp layout_test.cpp parsers_test.cpp
  LIBRARIES cgx_environments)
cgx_add_test(roll_call_test SOURCES roll_call_test.cpp LIBRARIES cgx_environments THREADED)

cgx_add_fuzzer(launch_values_fuzzer SOURCES values_fuzzer.cpp LIBRARIES cgx_environments)
cgx_add_fuzzer(roll_call_fuzzer SOURCES messages_fuzzer.cpp LIBRARIES cgx_environments)
