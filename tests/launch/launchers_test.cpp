// What the recorded launches leave out: precedence, ports, overrides and the launchers' rarer modes.

#include <gmock/gmock.h>

#include <algorithm>
#include <fstream>
#include <set>

#include "environments/host_list.h"
#include "environments/launch.h"
#include "environments/libraries.h"
#include "tests/launch/refusal.h"

namespace cgx::environments {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Pair;

// From "A=1 B=2". A later value wins, and a "~" stands for a blank.
Variables variables_of(const std::string& text) {
  Variables::Map values;
  for (std::string word : split(text, " ")) {
    std::ranges::replace(word, '~', ' ');
    values[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  }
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

// The variables of a process that `first` starts, which inherits `text`.
std::string child_of(const Launch& first, std::string text) {
  for (auto [name, value] : self_launch_variables(first)) {
    std::ranges::replace(value, ' ', '~');
    text += concat(" ", name, "=", value);
  }
  return text;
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
    const std::string child = child_of(first, lone + " LOCAL_RANK=2 MASTER_ADDR=127.0.0.1");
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

TEST(SelfLaunch, RankCountsNodesWhereTheLauncherOrTheTrainerSaysSo) {
  const std::string pod = "RANK=1 WORLD_SIZE=2 MASTER_ADDR=m ";
  EXPECT_EQ(outcome(pod + "PET_NNODES=2 PET_NPROC_PER_NODE=auto", counts(4)), "kubeflow 4/8+ m");
  EXPECT_EQ(outcome(pod + "PET_NNODES=2 PET_NPROC_PER_NODE=1", counts(4)), "kubeflow 1/2 m");
  EXPECT_EQ(outcome(pod, counts(4, 2)), "variables 4/8+ m");
  EXPECT_EQ(outcome(pod, counts(4)), "variables 1/2 m");
  EXPECT_EQ(outcome(pod + "LOCAL_RANK=0", counts(4, 2)), "variables 1/2 m");
  EXPECT_EQ(outcome(child_of(launch_of(pod, counts(4, 2)), pod + "LOCAL_RANK=3"), counts(4, 2)),
            "self 7/8 m");
}

TEST(SelfLaunch, TheFirstProcessKeepsItsPlaceWithoutTheMarkAmongItsVariables) {
  Request later = counts(3);
  later.self_launch = self_launch_variables(launch_of("", later)).at("CGX_SELF_LAUNCH");
  EXPECT_EQ(outcome("LOCAL_RANK=0 NODE_RANK=0", later), "self 0/3 127.0.0.1");
  EXPECT_EQ(outcome("", later), "self 0/3+ 127.0.0.1");
}

TEST(Clouds, SkyPilotsTasksAreToldApartAlsoByTheProcessesThatANodeStarts) {
  const std::string node =
      "SKYPILOT_NODE_RANK=1 SKYPILOT_NUM_NODES=2 SKYPILOT_NODE_IPS=10.0.0.1 SKYPILOT_TASK_ID=";
  const Launch first = launch_of(node + "a", counts(2));
  EXPECT_NE(first.store.port, launch_of(node + "b", counts(2)).store.port);
  EXPECT_THAT(first.job, HasSubstr("SkyPilot"));
  EXPECT_EQ(launch_of(child_of(first, node + "a LOCAL_RANK=1"), counts(2)).job, first.job);
}

const std::string kSageMaker =
    R"(SM_HOSTS=["algo-1","algo-2","algo-3"] SM_RESOURCE_CONFIG={"hosts":["algo-1","algo-2","algo-3"],)"
    R"("instance_groups":[{"hosts":["algo-1"],"instance_group_name":"data","instance_type":"c5"},)"
    R"({"hosts":["algo-3","algo-2"],"instance_group_name":"dnn","instance_type":"p4"}],"x":"eth0"} )";

TEST(Clouds, SageMakerTrainsOnItsDistributionGroups) {
  const std::string gpus = kSageMaker + "SM_CURRENT_HOST=algo-2 SM_CURRENT_INSTANCE_GROUP=dnn ";
  const std::string chosen = R"(SM_DISTRIBUTION_INSTANCE_GROUPS=["dnn"] )";
  EXPECT_EQ(outcome(gpus + "SM_DISTRIBUTION_INSTANCE_GROUPS=[]"), "cloud 1/3 algo-1");
  EXPECT_EQ(outcome(gpus + chosen), "cloud 1/2 algo-3");
  EXPECT_EQ(outcome(kSageMaker + chosen + "SM_CURRENT_HOST=algo-1 SM_CURRENT_INSTANCE_GROUP=data"),
            "cloud 0/1 127.0.0.1");
}

TEST(Clouds, SageMakersMpiRanksMeetWhetherOrNotTheyHaveItsAddress) {
  const Launch remote = launch_of(kSageMaker + kOpenMpi);
  const Launch local = launch_of(kSageMaker + kOpenMpi + "MASTER_ADDR=algo-1 MASTER_PORT=7777");
  EXPECT_FALSE(remote.can_ask_mpi);
  EXPECT_EQ(remote.store.addresses, local.store.addresses);
  EXPECT_EQ(remote.store.port, local.store.port);
}

TEST(Submitit, ItsLocalTasksAreOneJob) {
  const std::string task = "SUBMITIT_EXECUTOR=local SUBMITIT_LOCAL_GLOBALID=1 SUBMITIT_LOCAL_NTASKS=2 ";
  EXPECT_EQ(outcome(task), "submitit 1/2 127.0.0.1");
  EXPECT_EQ(outcome(kBatch + task), "submitit 1/2 127.0.0.1");
  EXPECT_EQ(outcome(kStep + task + "SUBMITIT_EXECUTOR=slurm"), "slurm 1/4 n2");
  EXPECT_EQ(outcome(kStep + task + "SUBMITIT_LOCAL_GLOBALID=0 SUBMITIT_LOCAL_NTASKS=1"), "slurm 1/4 n2");
}

TEST(Refusals, NeverConcernAVariableThatTheLaunchCanDoWithout) {
  const std::string slurm =
      "SLURM_JOB_ID SLURM_JOB_NODELIST SLURM_STEP_NODELIST SLURM_NTASKS SLURM_NTASKS_PER_NODE SLURM_NNODES "
      "SLURM_STEP_TASKS_PER_NODE SLURM_LOCALID SLURM_NODEID SLURM_STEP_ID ";
  const std::string lsf = "LSB_HOSTS LSB_MCPU_HOSTS ";
  const std::string by_hand = "LOCAL_RANK LOCAL_WORLD_SIZE NODE_RANK GROUP_RANK JOB_COMPLETION_INDEX ";
  // Each launch, and the variables that it does not need.
  const std::vector<std::pair<std::string, std::string>> launches = {
      {"", "MASTER_ADDR MASTER_PORT LOCAL_WORLD_SIZE JOB_COMPLETION_INDEX " + slurm},
      {kBatch, slurm},
      {kStep + "MASTER_ADDR=m", slurm + by_hand + "RANK WORLD_SIZE"},
      {kStep, "MASTER_ADDR SLURM_JOB_NODELIST"},
      {kStep + "SLURM_GTIDS=0,1,2,3 SLURM_STEP_NODELIST=", "MASTER_PORT"},
      {"RANK=1 WORLD_SIZE=2 MASTER_ADDR=m", by_hand},
      {kTorchrun + "RANK=1 WORLD_SIZE=2", by_hand + "GROUP_WORLD_SIZE"},
      {kBatch + kOpenMpi + "MASTER_ADDR=m",
       slurm + "OMPI_COMM_WORLD_LOCAL_RANK OMPI_COMM_WORLD_LOCAL_SIZE OMPI_MCA_orte_num_nodes "
               "AZ_BATCH_MASTER_NODE SM_HOSTS"},
      {kOpenMpi + "LSB_JOBID=1", lsf},
      {"PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=0 MASTER_ADDR=m", "PMI_FD MPI_LOCALRANKID MPI_LOCALNRANKS"},
      {"PALS_RANKID=1 PMI_SIZE=2 MASTER_ADDR=m", "PALS_LOCAL_RANKID PALS_LOCAL_SIZE PALS_NODEID"},
      {"FLUX_TASK_RANK=1 FLUX_JOB_SIZE=2 MASTER_ADDR=m", "FLUX_TASK_LOCAL_ID FLUX_JOB_NNODES"},
      {"LSF_PM_TASKID=2 LSB_DJOB_NUMPROC=2 LSB_JOBID=1 MASTER_ADDR=m", lsf + "WORLD_SIZE"},
      {"PET_NNODES=2 RANK=1 MASTER_ADDR=m MASTER_PORT=5", "WORLD_SIZE PET_MASTER_ADDR PET_MASTER_PORT"},
      {"SKYPILOT_NODE_RANK=1 SKYPILOT_NUM_NODES=2 MASTER_ADDR=m", "SKYPILOT_NODE_IPS"},
  };
  for (const auto& [launch, names] : launches) {
    for (const std::string& name : split(names, " ")) {
      for (const char* value : {"[?", "99999999999999999999!"})
        EXPECT_EQ(outcome(concat(launch, " ", name, "=", value)), outcome(launch)) << launch << ": " << name;
    }
  }
  EXPECT_EQ(outcome("LOCAL_RANK=-1", counts(2)), "self 0/2+ 127.0.0.1");

  Request in_group;
  in_group.has_group = true;
  EXPECT_EQ(outcome("RANK=1 WORLD_SIZE=2 MASTER_ADDR=[? MASTER_PORT=x", in_group), "variables 1/2 ?");
}

TEST(Refusals, NameAMalformedVariableThatIsNeeded) {
  EXPECT_THAT(outcome(kStep + "SLURM_STEP_NODELIST=n[2"), HasSubstr("SLURM_STEP_NODELIST is 'n[2'"));
  EXPECT_THAT(outcome(kStep + "MASTER_PORT=tcp://a:1"), HasSubstr("MASTER_PORT is"));
  EXPECT_THAT(outcome("RANK=1 WORLD_SIZE=2 MASTER_ADDR=n[1-2]"), HasSubstr("MASTER_ADDR is"));
  EXPECT_THAT(outcome("LOCAL_RANK=one WORLD_SIZE=2"), HasSubstr("LOCAL_RANK is"));
  EXPECT_THAT(outcome("PALS_RANKID=1 PALS_LOCAL_SIZE=2 LSB_JOBID=1 LSB_HOSTS=?"),
              HasSubstr("LSB_HOSTS lists"));
}

TEST(Refusals, NameWhatIsMissing) {
  EXPECT_THAT(outcome("", counts(2, 2)), HasSubstr("NODE_RANK"));
  EXPECT_THAT(outcome("NODE_RANK=1", counts(2)), HasSubstr("num_nodes"));
  EXPECT_THAT(outcome("WORLD_SIZE=2"), HasSubstr("Export RANK"));
  EXPECT_THAT(outcome("RANK=1"), HasSubstr("Export WORLD_SIZE"));
  EXPECT_THAT(outcome("PET_NNODES=1:4"), HasSubstr("torchrun"));
  EXPECT_THAT(outcome(kBatch + "SLURM_JOB_NUM_NODES=3"), HasSubstr("srun"));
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

TEST(StoreEndpoint, MpiLaunchesOfOneAllocationDifferAndLookForRankZeroOnAllItsHosts) {
  const std::string hydra = kStep + "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1 ";
  for (const std::string& launch :
       {hydra + "SLURM_STEP_ID=", hydra + "I_MPI_HYDRA_UUID=", kBatch + kOpenMpi + "PMIX_NAMESPACE=",
        kBatch + "PALS_RANKID=1 PMI_SIZE=4 PALS_APID="}) {
    const Launch first = launch_of(launch + "1");
    const Launch second = launch_of(launch + "2");
    EXPECT_NE(first.job, second.job);
    EXPECT_NE(first.store.port, second.store.port);
    EXPECT_THAT(first.store.other_hosts, ElementsAre("n2", "n3")) << launch;
  }
  EXPECT_THAT(launch_of(kBatch + kOpenMpi + "PMIX_NAMESPACE=1 OMPI_MCA_orte_num_nodes=3").store.other_hosts,
              IsEmpty());
  EXPECT_THAT(launch_of(hydra + "SLURM_STEP_ID= PMI_SIZE=8").store.other_hosts, IsEmpty());
}

TEST(StoreEndpoint, MpiIsAskedOnlyWhenNothingElseTells) {
  EXPECT_TRUE(launch_of(kOpenMpi).can_ask_mpi);
  EXPECT_TRUE(launch_of(kBatch + kOpenMpi + "OMPI_MCA_orte_num_nodes=2").can_ask_mpi);
  EXPECT_FALSE(launch_of(kBatch + kOpenMpi + "OMPI_MCA_orte_num_nodes=2 PMIX_NAMESPACE=a").can_ask_mpi);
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

TEST(Libraries, SaysWhichSettingLiftsTheLimitOnChannels) {
  for (const char* harmless :
       {"", "NCCL_MIN_NCHANNELS=4", "NCCL_MIN_NCHANNELS=2 NCCL_MIN_NRINGS=16", "NCCL_MAX_CTAS=2"})
    EXPECT_EQ(remark_on_channels(variables_of(harmless), 4), "") << harmless;
  for (const char* setting : {"NCCL_MIN_NCHANNELS=32", "NCCL_MIN_NRINGS=8", "NCCL_MAX_CTAS=5"})
    EXPECT_THAT(remark_on_channels(variables_of(setting), 4), ::testing::StartsWith(setting));
}

TEST(Pals, WithoutASizeTakesItFromTheNodeFileOrTheTrainer) {
  const std::string pals = "PALS_RANKID=3 PALS_LOCAL_SIZE=2 PBS_JOBID=1.pbs ";
  const auto path = testing::TempDir() + "cgx-nodes-" + random_token();
  std::ofstream(path) << "a\na\nb\nb\nc\nc\n";
  EXPECT_EQ(outcome(pals + "PBS_NODEFILE=" + path), "pals 3/6 a");
  std::remove(path.c_str());
  EXPECT_EQ(outcome(pals + "MASTER_ADDR=m", counts(2, 2)), "pals 3/4 m");
}

TEST(HostFiles, MayBeWrittenAsForAnMpiLauncher) {
  for (const char* text :
       {"a\nb-2.x\n10.0.0.3", "a a\nb-2.x,10.0.0.3\n", "a:2\r\nb-2.x:1\r\n\r\n10.0.0.3 : 4\r\n",
        "\xef\xbb\xbf# hosts: 3\n  a slots=2 # first\n\tb-2.x\tslots = 2 max_slots=4\n#c\n10.0.0.3 2",
        "me@a:2:ifhn=a-ib\rb-2.x:binding=user:0,1\r10.0.0.3 slots=1,max_slots=2"}) {
    EXPECT_THAT(hosts_in_file("FILE", text), ElementsAre("a", "b-2.x", "10.0.0.3")) << text;
  }
  for (const char* text : {"a\nslots=2", "node[1-2]", "fd00::1", "\xff\xfe"})
    EXPECT_THAT(refusal_of([&] { hosts_in_file("FILE", text); }), HasSubstr("FILE lists '")) << text;
}

TEST(HostFiles, AreNamedWhenTheyGiveNoHost) {
  const auto path = testing::TempDir() + "cgx-nodes-" + random_token();
  const std::string pals = "PALS_RANKID=1 PALS_LOCAL_SIZE=1 PBS_JOBID=1.pbs PBS_NODEFILE=" + path;
  const std::string lsf = "LSF_PM_TASKID=2 LSB_DJOB_NUMPROC=2 LSB_JOBID=5 LSB_DJOB_HOSTFILE=" + path;
  for (const char* text :
       {static_cast<const char*>(nullptr), "", "\n# none\n", "::1 slots=2\n", "node[1-2]"}) {
    if (text != nullptr) std::ofstream(path) << text;
    EXPECT_THAT(outcome(pals), HasSubstr("PBS_NODEFILE (" + path + ") lists"));
    EXPECT_THAT(launch_of(pals + " PMI_SIZE=2").store.problem, HasSubstr(path));  // MPI may yet tell
    EXPECT_THAT(outcome(lsf), HasSubstr("LSB_DJOB_HOSTFILE (" + path + ") lists"));
    EXPECT_EQ(outcome(lsf + " MASTER_ADDR=m"), "lsf 1/2 m");
  }
  std::remove(path.c_str());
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

TEST(Slurm, AReservedStepMayBePrintedWithASign) {
  for (const char* batch : {"", "SLURM_STEP_ID=-5", "SLURM_STEP_ID=4294967291"})
    EXPECT_THAT(outcome(kBatch + "SLURM_NTASKS=2 " + batch), HasSubstr("without srun")) << batch;
  for (const char* shell : {"SLURM_STEP_ID=-6", "SLURM_STEP_ID=4294967290"})
    EXPECT_EQ(outcome(kBatch + "SLURM_NTASKS=2 " + shell), "self 0/1 127.0.0.1") << shell;
}

TEST(Slurm, ANotebookMayRunInAJobOfSeveralTasks) {
  Request notebook = counts(2);
  notebook.is_interactive = true;
  EXPECT_EQ(outcome(kBatch + "SLURM_NTASKS=8", notebook), "self 0/2+ 127.0.0.1");
}

TEST(Slurm, AShellOrASubmittedJobIsNotTheStepWhoseVariablesItHas) {
  const std::string first = kStep + "SLURM_PROCID=0 ";
  const std::string shell = first + "SLURM_PTY_PORT=1 SLURM_JOB_NAME=bash ";
  for (const std::string& heir :
       {shell, first + "SLURM_NTASKS=1 ", first + "SLURMD_NODENAME=n1 ", first + "SLURM_STEP_ID=-5 "}) {
    for (const char* pmi :
         {"", "PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.0", "PMI_RANK=0 PMI_SIZE=4 PMI_JOBID=7.0",
          "PALS_RANKID=0 PALS_APID=7.0 PMI_RANK=0 PMI_JOBID=7"}) {
      EXPECT_EQ(outcome(heir + pmi), "self 0/1 127.0.0.1") << heir << pmi;
    }
    // A launcher that was started there is still believed.
    EXPECT_EQ(outcome(heir + "PMI_JOBID=7.0 PMI_RANK=0 PMI_SIZE=6"), "pmi 0/6 n1") << heir;
    EXPECT_EQ(outcome(heir + "PALS_RANKID=0 PMI_SIZE=4 PALS_APID=5e1f-77"), "pals 0/4 n1") << heir;
  }
  EXPECT_EQ(outcome(first + "SLURM_NTASKS=4 SLURMD_NODENAME=n3"), "slurm 0/4 n2");
  EXPECT_THAT(outcome(first + "SLURM_NTASKS=2"), HasSubstr("without srun"));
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
  EXPECT_TRUE(requeues(kBatch + "SLURM_NTASKS=1 SLURM_STEP_ID=-5 SLURM_JOB_ID=? SLURM_STEP_NODELIST=[?"));
  EXPECT_FALSE(requeues(kBatch + "SLURM_NTASKS=1 SLURM_STEP_ID=-6"));
  for (const char* name : {"bash", "interactive"})  // for which Lightning does not resume
    EXPECT_FALSE(requeues(kStep + "SLURM_NTASKS=4 SLURM_JOB_NAME=" + name));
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
