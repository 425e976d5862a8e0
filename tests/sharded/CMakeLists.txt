cgx_add_test(mesh_test SOURCES mesh_test.cpp usage_test.cpp LIBRARIES cgx_strategy_core)
