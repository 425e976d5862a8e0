// What the recorded launches leave out: precedence, ports, overrides and the launchers' rarer modes.

#include <gmock/gmock.h>

#include <fstream>
#include <set>

#include "environments/launch.h"
#include "environments/libraries.h"
#include "tests/launch/refusal.h"

namespace cgx::environments {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Pair;

// From "A=1 B=2". A later value wins.
Variables variables_of(const std::string& text) {
  Variables::Map values;
  for (const auto& word : split(text, " "))
    values[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  return Variables(values);
}

Launch launch_of(const std::string& text, const Request& request = {}) {
  return detect(variables_of(text), request);
}

// As in "slurm 1/4 node1", with a "+" for a process that starts others.
std::string outcome(const std::string& text, const Request& request = {}) {
  try {
    const Launch launch = launch_of(text, request);
    return concat(launch.launcher, " ", launch.rank, "/", launch.world_size,
                  launch.starts_others ? "+ " : " ",
                  launch.store.addresses.empty() ? "?" : launch.store.addresses[0]);
  } catch (const Refusal& refusal) {
    return refusal.what();
  }
}

Request counts(int devices, int num_nodes = 1) {
  Request request;
  request.devices = devices;
  request.num_nodes = num_nodes;
  return request;
}

const std::string kBatch = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_JOB_NODELIST=n[1-3] ";
const std::string kStep =
    kBatch + "SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NODELIST=n[2-3] ";
const std::string kTorchrun =
    "TORCHELASTIC_RUN_ID=x TORCHELASTIC_USE_AGENT_STORE=True MASTER_ADDR=m MASTER_PORT=5 ";
const std::string kOpenMpi = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=6 ";

TEST(Precedence, TheInnerLauncherWins) {
  EXPECT_EQ(outcome(kStep), "slurm 1/4 n2");
  EXPECT_EQ(outcome(kStep + "PMI_RANK=1 PMI_SIZE=4"), "slurm 1/4 n2");
  EXPECT_EQ(outcome(kStep + kOpenMpi), "openmpi 2/6 n1");
  EXPECT_EQ(outcome(kStep + "PMI_RANK=5 PMI_SIZE=6 MPI_LOCALRANKID=1"), "hydra 5/6 n1");
  EXPECT_EQ(outcome(kStep + kOpenMpi + kTorchrun + "RANK=7 WORLD_SIZE=8"), "torchrun 7/8 m");
  EXPECT_EQ(outcome(kOpenMpi + "LSB_JOBID=1 LSF_PM_TASKID=1 LSB_HOSTS=a"), "openmpi 2/6 a");
}

TEST(Precedence, ACraysSchedulerIsNotTakenForPals) {
  EXPECT_EQ(outcome(kStep + "PALS_RANKID=1"), "slurm 1/4 n2");
  EXPECT_EQ(outcome(kStep + "PALS_RANKID=1 PMI_RANK=1 PMI_SIZE=4"), "slurm 1/4 n2");
  EXPECT_EQ(outcome("FLUX_TASK_RANK=1 FLUX_JOB_SIZE=2 PALS_RANKID=1 MASTER_ADDR=m"), "flux 1/2 m");
  EXPECT_EQ(outcome(kStep + "PALS_RANKID=1 PMI_SIZE=8"), "pals 1/8 n1");
  EXPECT_EQ(outcome(kBatch + "PALS_RANKID=0 PMI_SIZE=8"), "pals 0/8 n1");
}

TEST(Precedence, AStaleRankLosesButAScriptsOwnProcessesWin) {
  EXPECT_EQ(outcome(kStep + "RANK=0 LOCAL_RANK=0 WORLD_SIZE=1"), "slurm 1/4 n2");
  EXPECT_EQ(outcome(kStep + "RANK=0 LOCAL_RANK=0 WORLD_SIZE=16"), "slurm 1/4 n2");
  EXPECT_EQ(outcome(kStep + "SLURM_STEP_NUM_TASKS=2 RANK=5 LOCAL_RANK=1 WORLD_SIZE=8"), "variables 5/8 n2");
  EXPECT_EQ(outcome(kStep + "SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 RANK=1 WORLD_SIZE=2 MASTER_ADDR=m"),
            "variables 1/2 m");
}

TEST(Precedence, AnUnknownMpiIsNotTakenForALoneProcess) {
  EXPECT_EQ(outcome("PMI_RANK=1 PMI_SIZE=2"), "pmi 1/2 ?");
  EXPECT_THAT(outcome("PMIX_RANK=1"), HasSubstr("world size is unknown"));
  EXPECT_THAT(outcome("PMI_ID=1 MPI_LOCALRANKID=1"), HasSubstr("world size is unknown"));
  EXPECT_EQ(outcome("PMI_ID=1 MPI_LOCALRANKID=1 WORLD_SIZE=2 MPI_LOCALNRANKS=2"), "hydra 1/2 127.0.0.1");
}

TEST(SelfLaunch, ALoneProcessStartsTheOthersWhateverStartedIt) {
  for (const std::string& lone :
       {std::string(), std::string("RANK=0 WORLD_SIZE=1 LOCAL_RANK=0 MASTER_ADDR=elsewhere"),
        kTorchrun + "RANK=0 WORLD_SIZE=1", kOpenMpi + "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1",
        kStep + "SLURM_PROCID=0 SLURM_PTY_PORT=1 SLURM_JOB_NAME=bash",
        std::string("JOB_COMPLETION_INDEX=3")}) {
    ASSERT_EQ(outcome(lone, counts(3)), "self 0/3+ 127.0.0.1") << lone;
    const Launch first = launch_of(lone, counts(3));
    EXPECT_EQ(first.store.port, 0);
    std::string child = lone + " LOCAL_RANK=2 MASTER_ADDR=127.0.0.1";
    for (const auto& [name, value] : self_launch_variables(first)) child += concat(" ", name, "=", value);
    EXPECT_EQ(outcome(child, counts(3)), "self 2/3 127.0.0.1") << child;
  }
}

TEST(SelfLaunch, OneProcessPerNodeStartsItsNode) {
  EXPECT_EQ(outcome("NODE_RANK=1 MASTER_ADDR=m", counts(4, 2)), "variables 4/8+ m");
  EXPECT_EQ(outcome("NODE_RANK=1 MASTER_ADDR=m WORLD_SIZE=8", counts(4)), "variables 4/8+ m");
  EXPECT_EQ(outcome("NODE_RANK=1 LOCAL_RANK=3 MASTER_ADDR=m", counts(4, 2)), "variables 7/8 m");
  EXPECT_EQ(outcome("JOB_COMPLETION_INDEX=2 MASTER_ADDR=m", counts(1, 3)), "variables 2/3 m");
  EXPECT_EQ(outcome("PET_NNODES=2 PET_NPROC_PER_NODE=4 RANK=1 WORLD_SIZE=8 MASTER_ADDR=m"),
            "kubeflow 4/8+ m");
  EXPECT_EQ(outcome("PET_NNODES=2 PET_NODE_RANK=1 PET_MASTER_ADDR=m", counts(2)), "kubeflow 2/4+ m");
  EXPECT_EQ(outcome(R"(SM_HOSTS=["algo-1","algo-2"] SM_CURRENT_HOST=algo-2)", counts(2)),
            "cloud 2/4+ algo-1");
  EXPECT_EQ(outcome("SKYPILOT_NODE_RANK=1 SKYPILOT_NUM_NODES=2 SKYPILOT_NODE_IPS=10.0.0.1\n10.0.0.2"),
            "cloud 1/2 10.0.0.1");
  EXPECT_EQ(outcome("AWS_BATCH_JOB_NODE_INDEX=1 AWS_BATCH_JOB_MAIN_NODE_INDEX=1 AWS_BATCH_JOB_NUM_NODES=2"),
            "cloud 0/2 localhost");
}

TEST(Refusals, NameWhatIsMissing) {
  EXPECT_THAT(outcome("", counts(2, 2)), HasSubstr("NODE_RANK"));
  EXPECT_THAT(outcome("NODE_RANK=1", counts(2)), HasSubstr("num_nodes"));
  EXPECT_THAT(outcome("WORLD_SIZE=2"), HasSubstr("Export RANK"));
  EXPECT_THAT(outcome("RANK=1"), HasSubstr("Export WORLD_SIZE"));
  EXPECT_THAT(outcome("PET_NNODES=1:4"), HasSubstr("torchrun"));
  EXPECT_THAT(outcome(kBatch + "SLURM_JOB_NUM_NODES=3"), HasSubstr("srun"));
  EXPECT_THAT(outcome(kStep + "SLURM_STEP_TASKS_PER_NODE=1(x999999999)"),
              HasSubstr("SLURM_STEP_TASKS_PER_NODE"));
  EXPECT_THAT(outcome("NODE_RANK=0", counts(1000, 1000)), HasSubstr("world size above"));
}

TEST(StoreEndpoint, PortsDifferBetweenJobsAndStepsEvenUnderPyxis) {
  std::set<int> ports;
  for (int job = 48200; job < 48300; ++job) {
    for (int step = 0; step < 50; ++step) {
      const auto ids =
          concat("SLURM_JOB_ID=", job, " SLURM_STEP_ID=", step, " MASTER_PORT=", 61000 + job % 4536);
      ports.insert(launch_of(kStep + ids).store.port);
    }
  }
  EXPECT_EQ(ports.size(), 5000);
  EXPECT_EQ(launch_of(kStep + "MASTER_PORT=1234").store.port, 1234);
  const std::string lsf = "LSF_PM_TASKID=1 LSB_DJOB_NUMPROC=2 LSB_JOBID=5 LSB_JOBINDEX=";
  EXPECT_NE(launch_of(lsf + "1").store.port, launch_of(lsf + "2").store.port);
}

TEST(StoreEndpoint, AnAddressThatCannotServeTheStepIsPassedOver) {
  EXPECT_EQ(outcome(kStep + "MASTER_ADDR=n1.example.org"), "slurm 1/4 n2");
  EXPECT_EQ(outcome(kStep + "MASTER_ADDR=localhost"), "slurm 1/4 n2");
  EXPECT_EQ(outcome(kStep + "MASTER_ADDR=n3"), "slurm 1/4 n3");
  EXPECT_EQ(outcome(kStep + "MASTER_ADDR=n2-ib"), "slurm 1/4 n2-ib");
}

TEST(StoreEndpoint, MpiIsAskedOnlyWhenNothingElseTells) {
  EXPECT_TRUE(launch_of(kOpenMpi).can_ask_mpi);
  EXPECT_TRUE(launch_of(kBatch + kOpenMpi + "OMPI_MCA_orte_num_nodes=2").can_ask_mpi);
  EXPECT_FALSE(launch_of(kOpenMpi + "MASTER_ADDR=m").can_ask_mpi);
  EXPECT_FALSE(launch_of(kOpenMpi + "OMPI_COMM_WORLD_LOCAL_SIZE=6").can_ask_mpi);
}

TEST(Libraries, TheUsersInterfaceIsKept) {
  EXPECT_THAT(library_settings(variables_of("GLOO_SOCKET_IFNAME=ib0"), {}, "eth0").variables, IsEmpty());
  EXPECT_THAT(library_settings(variables_of("NCCL_SOCKET_IFNAME=ib0"), {}, "eth0").variables,
              ElementsAre(Pair("GLOO_SOCKET_IFNAME", "eth0")));
}

TEST(Libraries, ASettingInNcclsFileIsKeptButACommentIsNone) {
  JobLayout layout;
  layout.locked_out = "ranks 0-1 on a";
  const auto path = testing::TempDir() + "cgx-nccl-" + random_token();
  const auto settings_with = [&](const char* text) {
    std::ofstream(path) << text;
    return library_settings(variables_of("NCCL_CONF_FILE=" + path), layout, "").variables;
  };
  EXPECT_THAT(settings_with("NCCL_DEBUG=WARN\r\nNCCL_P2P_DISABLE=0\r\n"), IsEmpty());
  EXPECT_THAT(settings_with("# NCCL_P2P_DISABLE=0\n"), ElementsAre(Pair("NCCL_P2P_DISABLE", "1")));
  std::remove(path.c_str());
}

TEST(Pals, WithoutASizeTakesItFromTheNodeFileOrTheTrainer) {
  const std::string pals = "PALS_RANKID=3 PALS_LOCAL_SIZE=2 PBS_JOBID=1.pbs ";
  const auto path = testing::TempDir() + "cgx-nodes-" + random_token();
  std::ofstream(path) << "a\na\nb\nb\nc\nc\n";
  EXPECT_EQ(outcome(pals + "PBS_NODEFILE=" + path), "pals 3/6 a");
  std::remove(path.c_str());
  EXPECT_EQ(outcome(pals + "MASTER_ADDR=m", counts(2, 2)), "pals 3/4 m");
}

TEST(Lsf, AnExportedSizeOutranksTheSlots) {
  const std::string blaunch = "LSF_PM_TASKID=2 LSB_DJOB_NUMPROC=16 LSB_JOBID=5 LSB_HOSTS=a ";
  EXPECT_EQ(outcome(blaunch), "lsf 1/16 a");
  EXPECT_EQ(outcome(blaunch + "WORLD_SIZE=2"), "lsf 1/2 a");
}

TEST(Slurm, NeverCountsNoTaskOnItsOwnNode) {
  for (const char* counts : {"SLURM_GTIDS=,", "SLURM_STEP_TASKS_PER_NODE=0(x2)"}) {
    EXPECT_EQ(launch_of(kStep + counts).local_size, std::nullopt) << counts;
  }
}

TEST(Slurm, RequeuesWhereEveryProcessGetsTheSignal) {
  const auto requeues = [](const std::string& text, int devices = 1) {
    return can_requeue(launch_of(text, counts(devices)), variables_of(text));
  };
  EXPECT_TRUE(requeues(kStep + "SLURM_NTASKS=4"));
  EXPECT_TRUE(requeues(kBatch + "SLURM_NTASKS=1"));
  EXPECT_FALSE(requeues(kBatch + "SLURM_NTASKS=1", 2));
  EXPECT_FALSE(requeues(kBatch));
  EXPECT_FALSE(requeues(kStep + kTorchrun + "SLURM_NTASKS=4 RANK=0 WORLD_SIZE=8"));
  EXPECT_FALSE(requeues(""));
}

TEST(Torchrun, AVirtualLocalRankIsMadeTrue) {
  const auto ranks = "RANK=7 WORLD_SIZE=8 LOCAL_RANK=0 LOCAL_WORLD_SIZE=4 GROUP_RANK=1 GROUP_WORLD_SIZE=2";
  EXPECT_EQ(launch_of(kTorchrun + ranks).local_rank, 3);
}

TEST(Overrides, ReplaceWhatIsDetected) {
  Request request;
  request.launcher = "slurm";
  EXPECT_EQ(outcome(kStep + kOpenMpi, request), "slurm 1/4 n2");
  EXPECT_THAT(outcome(kOpenMpi, request), HasSubstr("none of that launcher's variables"));
  request.launcher = "self";
  EXPECT_EQ(outcome(kBatch + "SLURM_NTASKS=4", request), "self 0/1 127.0.0.1");

  request = counts(4);
  request.global_rank = 2;
  EXPECT_EQ(outcome(kStep, request), "slurm 2/4 n2");
  request.world_size = 3;
  request.main_address = Address{"m", {}};
  EXPECT_EQ(outcome("RANK=nonsense", request), "arguments 2/3 m");
  EXPECT_EQ(outcome(kBatch + "SLURM_NTASKS=4", request), "arguments 2/3 m");
}

}  // namespace
}  // namespace cgx::environments
