cgx_add_test(data_test SOURCES cursor_test.cpp draws_test.cpp progress_test.cpp LIBRARIES cgx_strategy_core)
