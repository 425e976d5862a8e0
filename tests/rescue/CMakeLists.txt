cgx_add_test(rescue_test SOURCES rescue_test.cpp LIBRARIES cgx_strategy_core)
