// Whatever the variables hold, detection gives a possible launch or a Refusal.

#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>
#include <cstdlib>

#include "environments/gpus.h"
#include "environments/host_list.h"
#include "environments/launch.h"
#include "tests/launch/refusal.h"

namespace cgx::environments {
namespace {

// Those that name a file are left out.
constexpr std::string_view kNames =
    "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE NODE_RANK GROUP_RANK GROUP_WORLD_SIZE MASTER_ADDR "
    "MASTER_PORT TORCHELASTIC_RUN_ID CGX_SELF_LAUNCH CUDA_VISIBLE_DEVICES SLURM_JOB_ID SLURM_STEP_ID "
    "SLURM_PROCID SLURM_NTASKS SLURM_STEP_NUM_TASKS SLURM_STEP_NODELIST SLURM_JOB_NODELIST "
    "SLURM_STEP_TASKS_PER_NODE SLURM_GTIDS SLURM_STEP_GPUS SLURM_GPUS_ON_NODE SLURMD_NODENAME "
    "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE PMI_RANK PMI_SIZE MPI_LOCALRANKID PALS_RANKID "
    "PALS_LOCAL_SIZE LSB_JOBID LSB_HOSTS LSB_MCPU_HOSTS LSF_PM_TASKID LSB_DJOB_NUMPROC JSM_NAMESPACE_RANK "
    "FLUX_TASK_RANK FLUX_JOB_SIZE PET_NNODES PET_NPROC_PER_NODE SM_HOSTS SM_CURRENT_HOST "
    "SKYPILOT_NODE_RANK SKYPILOT_NODE_IPS AWS_BATCH_JOB_NODE_INDEX JOB_COMPLETION_INDEX "
    "SM_RESOURCE_CONFIG SM_DISTRIBUTION_INSTANCE_GROUPS PMIX_NAMESPACE SUBMITIT_LOCAL_NTASKS ";

void check(bool condition) {
  if (!condition) std::abort();
}

void check_refusal(const std::string& message) {
  check(message == printable(message, 1000));
}

void fuzz(FuzzedDataProvider input) {
  static const auto names = split(kNames, " ");
  Request request;
  request.devices = input.ConsumeIntegralInRange(1, 4);
  request.num_nodes = input.ConsumeIntegralInRange(1, 3);
  Variables::Map values;
  while (input.remaining_bytes() > 0) {
    const auto& name = names[input.ConsumeIntegralInRange<std::size_t>(0, names.size() - 1)];
    const auto text = input.ConsumeBool() ? concat(input.ConsumeIntegralInRange(0, 9))
                                          : input.ConsumeRandomLengthString(64);
    values[name] = text;
    check_refusal(
        refusal_of([&] { check(std::ranges::all_of(expand_host_list(name, text), is_host_name)); }));
    check_refusal(refusal_of([&] { check(std::ranges::all_of(hosts_in_file(name, text), is_host_name)); }));
    check_refusal(refusal_of([&] { check(!parse_address(name, text).host.empty()); }));
  }
  const Variables variables(values);
  check(identify_gpus(variables, {"", ""}, 0).size() == 2);
  salvage(variables, request);
  check_refusal(refusal_of([&] {
    const Launch launch = detect(variables, request);
    can_requeue(launch, variables);
    check(launch.rank >= 0 && launch.rank < launch.world_size && launch.world_size <= kMaxWorldSize);
    check(launch.local_size.value_or(1) > 0 && launch.store.port >= 0 && launch.store.port <= kMaxPort);
  }));
}

}  // namespace
}  // namespace cgx::environments

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  cgx::environments::fuzz({data, size});
  return 0;
}
