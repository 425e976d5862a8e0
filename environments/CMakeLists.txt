add_library(cgx_environments STATIC
  gpus.cpp
  host_list.cpp
  launch.cpp
  launchers/allocation.cpp
  launchers/cloud.cpp
  launchers/flux.cpp
  launchers/hydra.cpp
  launchers/kubeflow.cpp
  launchers/lsf.cpp
  launchers/mvapich.cpp
  launchers/open_mpi.cpp
  launchers/pals.cpp
  launchers/plain_variables.cpp
  launchers/self_launch.cpp
  launchers/slurm.cpp
  launchers/submitit.cpp
  launchers/torchrun.cpp
  layout.cpp
  libraries.cpp
  rendezvous.cpp
  report.cpp
  roll_call.cpp
  startup_monitor.cpp)
target_link_libraries(cgx_environments PUBLIC cgx_base)
# Runs once per job, so the time to compile it matters more than its speed.
target_compile_options(cgx_environments PRIVATE -Og)
set_target_properties(cgx_environments PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

target_sources(cgx PRIVATE environment.cpp)
