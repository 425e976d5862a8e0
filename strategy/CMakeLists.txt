add_library(cgx_strategy_core STATIC error_estimate.cpp rules.cpp)
target_link_libraries(cgx_strategy_core PUBLIC cgx_group_core)

cgx_add_torch_sources(cgx_strategy
  board.cpp drift.cpp failure.cpp rescue.cpp shares.cpp vote.cpp weights.cpp
  error_probe.cpp replica.cpp scales.cpp statistics.cpp strategy.cpp)
target_link_libraries(cgx PRIVATE cgx_strategy_core)
