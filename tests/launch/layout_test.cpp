#include "environments/layout.h"

#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <random>
#include <set>

#include "base/record.h"
#include "environments/report.h"
#include "environments/roll_call.h"
#include "tests/launch/refusal.h"

namespace cgx::environments {
namespace {

using testing::AllOf;
using testing::HasSubstr;

struct Process {
  Variables::Map variables;
  Devices devices;
};

// The device of each process of one host, or the refusal.
std::string devices_of(const std::vector<Process>& processes) {
  std::vector<Report> reports;
  Launch launch;
  launch.world_size = std::ssize(processes);
  for (const Process& process : processes) {
    reports.push_back(make_report(launch, {}, Variables(process.variables), process.devices));
    ++launch.rank;
  }
  std::string devices;
  const auto refusal = refusal_of([&] {
    for (const Placement& placement : arrange(reports).placements)
      devices += std::to_string(placement.device);
  });
  return devices.empty() ? refusal : devices;
}

Process seeing(const std::string& list, Variables::Map more = {}) {
  more["CUDA_VISIBLE_DEVICES"] = list;
  return {more, {std::vector<std::string>(split(list, ",").size()), {0}}};
}

TEST(Gpus, SharedOnesGoInOrderAndOwnOnesFirst) {
  EXPECT_EQ(devices_of({seeing("4, 5,6"), seeing("4,5,6")}), "01");
  EXPECT_EQ(devices_of({seeing("0,1"), seeing("0,1"), seeing("2,3"), seeing("2,3")}), "0101");
  EXPECT_EQ(devices_of({seeing("0,1"), seeing("0")}), "10");
  EXPECT_EQ(devices_of({seeing("MIG-aa"), seeing("MIG-bb")}), "00");
}

TEST(Gpus, OneGpuIsNeverGivenTwice) {
  EXPECT_THAT(devices_of({seeing("1"), seeing("1")}), AllOf(HasSubstr("same GPU"), HasSubstr("ranks 0-1")));
  EXPECT_THAT(devices_of({seeing("GPU-1a2b"), seeing("GPU-1a2b3c4d")}), HasSubstr("same GPU"));
  EXPECT_THAT(devices_of({seeing("0,1"), seeing("0,1"), seeing("0,1")}), HasSubstr("3 processes for 2 GPUs"));
  EXPECT_THAT(devices_of({seeing("0"), {}}), HasSubstr("no GPU for rank 1"));
}

TEST(Gpus, RenumberingByControlGroupsIsSeenThrough) {
  const auto task = [](const char* gpus) { return seeing("0", {{"SLURM_STEP_GPUS", gpus}}); };
  EXPECT_EQ(devices_of({task("0"), task("1")}), "00");
  EXPECT_EQ(devices_of({task("2,3"), task("2,3")}), "00");
  EXPECT_THAT(devices_of({task("2"), task("2")}), HasSubstr("same GPU"));
}

TEST(Gpus, TheDriversWordOutranksTheVariables) {
  const auto with_uuid = [](const char* list, const char* uuid) {
    return Process{{{"CUDA_VISIBLE_DEVICES", list}}, {{uuid}, {0}}};
  };
  EXPECT_EQ(devices_of({with_uuid("0", "GPU-a"), with_uuid("0", "GPU-b")}), "00");
  EXPECT_EQ(devices_of({with_uuid("MIG-1", "GPU-a"), with_uuid("MIG-2", "GPU-a")}), "00");
  EXPECT_THAT(devices_of({with_uuid("0", "GPU-a"), with_uuid("1", "GPU-a")}), HasSubstr("same GPU (GPU-a)"));
}

TEST(Gpus, TasksThatSlurmLeavesUnboundShareTheirGpus) {
  const Process task = seeing("0,1", {{"SLURM_GPUS_PER_TASK", "1"}});
  EXPECT_EQ(devices_of({task, task}), "01");
}

TEST(Gpus, ProcessesWithOtherDeviceFilesAreLockedOutOfEachOthers) {
  const auto locked_out = [](const std::vector<std::string>& files_by_rank) {
    std::vector<Report> reports;
    Launch launch;
    launch.world_size = std::ssize(files_by_rank);
    for (const std::string& files : files_by_rank) {
      const std::filesystem::path directory = testing::TempDir() + "cgx-dev-" + random_token();
      std::filesystem::create_directories(directory / "nvidia-caps");
      for (const std::string& file : split(files, " ")) std::ofstream(directory / file).put(0);
      const Process process = seeing(concat("GPU-", launch.rank));
      reports.push_back(make_report(launch, {}, Variables(process.variables), process.devices));
      reports.back().usable_devices = hash_of_usable_devices(directory);
      std::filesystem::remove_all(directory);
      ++launch.rank;
    }
    return !arrange(reports).locked_out.empty();
  };
  EXPECT_FALSE(locked_out({"nvidia0 nvidia1 nvidiactl", "nvidia1 nvidia0 nvidia-modeset tty0"}));
  EXPECT_TRUE(locked_out({"nvidia0 nvidiactl", "nvidia1 nvidiactl"}));
  EXPECT_TRUE(locked_out({"nvidia0 nvidia1", "nvidia0 nvidia1", "nvidia2 nvidia3"}));
  EXPECT_TRUE(locked_out({"nvidia0 nvidia-caps/nvidia-cap12", "nvidia0 nvidia-caps/nvidia-cap21"}));
}

TEST(Gpus, AListOfDevicesIsKept) {
  const Process process = {{}, {{"", "", "", ""}, {3, 1}}};
  EXPECT_EQ(devices_of({process, process}), "31");
  EXPECT_THAT(devices_of({process, process, process}), HasSubstr("3 processes for 2 GPUs"));
}

TEST(JobLayout, AnyPlacementGivesDenseNodesAndLocalRanksInAnyOrderOfArrival) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<Report> reports(1 + random() % 24);
    for (int rank = 0; Report & report : reports) {
      report.rank = rank++;
      report.world_size = std::ssize(reports);
      report.local_rank = static_cast<int>(random() % 3) - 1;  // missing, virtual or by chance true
      report.host = concat("n", random() % 3);
      report.machine = concat(random() % 2);
      for (int index = 0; index < report.world_size; ++index) report.gpus.push_back({index, concat(index)});
      ASSERT_EQ(to_record(read_reports(to_record(report)).at(0)), to_record(report));
    }
    const JobLayout layout = arrange(reports);
    ASSERT_EQ(read_verdict(to_record<Verdict>(layout)), layout);
    std::set<std::string> machines;
    for (int node = 0; node < std::ssize(layout.hosts); ++node) {
      const auto ranks = layout.ranks_on(node);
      const auto machine_of = [&](int rank) { return reports[rank].host + reports[rank].machine; };
      ASSERT_TRUE(machines.insert(machine_of(ranks.at(0))).second);
      for (int place = 0; place < std::ssize(ranks); ++place) {
        ASSERT_EQ(layout.placements[ranks[place]], (Placement{node, place, place}));
        ASSERT_EQ(machine_of(ranks[place]), machine_of(ranks[0]));
      }
    }
    std::ranges::shuffle(reports, random);
    ASSERT_EQ(arrange(reports), layout);
  }
}

}  // namespace
}  // namespace cgx::environments
