#include "environments/launchers/launchers.h"

namespace cgx::environments {

// submitit's local executor, which imitates srun on one host. A lone task says nothing of the processes that
// it may go on to start, and neither does one that has submitted this job to Slurm.
std::optional<LauncherInfo> read_submitit(const Variables& variables, const Request& /*request*/) {
  if (variables.text("SUBMITIT_EXECUTOR") == "slurm" || variables.hint("SUBMITIT_LOCAL_NTASKS") <= 1)
    return std::nullopt;
  LauncherInfo info = read_ranks(variables, "SUBMITIT_LOCAL_GLOBALID", "SUBMITIT_LOCAL_NTASKS",
                                 "SUBMITIT_LOCAL_LOCALID", "SUBMITIT_LOCAL_NTASKS");
  info.job = "submitit job " + variables.text("SUBMITIT_LOCAL_JOB_ID").value_or("");
  return info;
}

}  // namespace cgx::environments
