cgx_add_test(rescue_test
  SOURCES ../step/fake_team.cpp marks_test.cpp rescue_test.cpp writers_test.cpp
  LIBRARIES cgx_strategy_core)
