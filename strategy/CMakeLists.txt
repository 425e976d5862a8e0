add_library(cgx_strategy_core STATIC
  data/cursor.cpp
  data/draws.cpp
  data/progress.cpp
  gradients/bit_chooser.cpp
  gradients/error_estimate.cpp
  gradients/optimizers.cpp
  gradients/rules.cpp
  gradients/saving.cpp
  options.cpp
  quorum/door.cpp
  quorum/election.cpp
  quorum/generation.cpp
  quorum/quorum.cpp
  quorum/voter.cpp
  replicas/mesh.cpp
  replicas/usage.cpp
  rescue/claim.cpp
  rescue/marks.cpp
  rescue/rescue.cpp
  rescue/writers.cpp
  step/metrics.cpp
  step/places.cpp
  step/step.cpp
  step/weights.cpp
  timing/breakdown.cpp
  timing/report.cpp)
target_link_libraries(cgx_strategy_core PUBLIC cgx_group_core)
# Handles a few numbers a step, so the time to compile it matters more than its speed.
target_compile_options(cgx_strategy_core PRIVATE -Og)
set_target_properties(cgx_strategy_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

cgx_add_torch_sources(cgx_strategy
  bindings.cpp
  data/shares.cpp
  faults/failure.cpp
  gradients/error_probe.cpp
  gradients/replica.cpp
  gradients/scales.cpp
  gradients/statistics.cpp
  replicas/drift.cpp
  replicas/outer_optimizer.cpp
  step/group_team.cpp
  strategy.cpp
  tensors/sketch.cpp
  timing/account.cpp
  timing/links.cpp)
