add_library(cgx_strategy_core STATIC host_loops.cpp rules.cpp)
target_link_libraries(cgx_strategy_core PUBLIC cgx_group_core)
# Every processor must compute the same scales, and errno would keep the square roots from being vectorised.
set_source_files_properties(host_loops.cpp PROPERTIES COMPILE_OPTIONS "-ffp-contract=off;-fno-math-errno")

cgx_add_torch_sources(cgx_strategy
  board.cpp drift.cpp failure.cpp vote.cpp
  error_probe.cpp preconditioner.cpp replica.cpp statistics.cpp strategy.cpp zero_rows.cpp)
target_link_libraries(cgx PRIVATE cgx_strategy_core)
