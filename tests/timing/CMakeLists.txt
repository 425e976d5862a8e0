cgx_add_test(report_test SOURCES report_test.cpp LIBRARIES cgx_strategy_core)
