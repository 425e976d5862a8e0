cgx_add_test(bits_test SOURCES bit_chooser_test.cpp rules_test.cpp LIBRARIES cgx_strategy_core)
