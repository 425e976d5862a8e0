cgx_add_test(bulletin_test SOURCES bulletin_test.cpp LIBRARIES cgx_control)
cgx_add_test(control_test SOURCES control_test.cpp LIBRARIES cgx_group_core THREADED)
cgx_add_test(tree_test SOURCES tree_test.cpp LIBRARIES cgx_control)
cgx_add_fuzzer(control_fuzzer SOURCES control_fuzzer.cpp LIBRARIES cgx_control)
