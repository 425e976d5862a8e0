cgx_add_test(step_test SOURCES fake_team.cpp parts_test.cpp step_test.cpp LIBRARIES cgx_strategy_core)
