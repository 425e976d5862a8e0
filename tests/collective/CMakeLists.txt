cgx_add_test(pipeline_test SOURCES pipeline_test.cpp LIBRARIES cgx_collective THREADED)
