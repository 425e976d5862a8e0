add_library(cgx_strategy_core STATIC bit_chooser.cpp breakdown.cpp error_estimate.cpp report.cpp rules.cpp)
target_link_libraries(cgx_strategy_core PUBLIC cgx_group_core)
# Handles a few numbers a step, so the time to compile it matters more than its speed.
target_compile_options(cgx_strategy_core PRIVATE -Og)
set_target_properties(cgx_strategy_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

cgx_add_torch_sources(cgx_strategy
  board.cpp drift.cpp failure.cpp rescue.cpp shares.cpp vote.cpp weights.cpp
  account.cpp error_probe.cpp links.cpp mesh.cpp outer_optimizer.cpp replica.cpp scales.cpp statistics.cpp strategy.cpp)
