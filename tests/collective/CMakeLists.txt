cgx_add_test(pipeline_test SOURCES pipeline_test.cpp LIBRARIES cgx_collective THREADED)
cgx_add_test(plan_test SOURCES cost_test.cpp route_test.cpp LIBRARIES cgx_group_core)
