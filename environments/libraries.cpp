#include "environments/libraries.h"

#include <algorithm>

#include "base/socket.h"

namespace cgx::environments {
namespace {

constexpr const char* kSeveralRanksPerGpu = "NCCL_MULTI_RANK_GPU_ENABLE";

// NCCL also reads its variables from files.
bool is_set_for_nccl(const Variables& variables, const std::string& name) {
  const std::string files = concat(read_file("/etc/nccl.conf"), "\n", variables.file("NCCL_CONF_FILE"), "\n",
                                   read_file(variables.text("HOME").value_or("") + "/.nccl.conf"));
  const auto sets_it = [&](const std::string& line) { return line.starts_with(name + "="); };
  return variables.has(name) || std::ranges::any_of(split(files, "\n"), sets_it);
}

}  // namespace

LibrarySettings library_settings(const Variables& variables, const JobLayout& layout,
                                 const std::string& interface) {
  LibrarySettings settings;
  const auto set_for_nccl = [&](const std::string& name, const std::string& value) {
    if (is_set_for_nccl(variables, name)) return name + " is set already, and is left as it is.";
    settings.variables[name] = value;
    return concat("So ", name, "=", value, " is set on every rank.");
  };

  if (!interface.empty() && !variables.has("GLOO_SOCKET_IFNAME")) {
    settings.variables["GLOO_SOCKET_IFNAME"] = interface;
    // NCCL rightly prefers InfiniBand. Without that it takes any interface, be it a bridge to nowhere.
    const auto is_infiniband = [](const Interface& each) {
      return each.is_up && each.name.starts_with("ib");
    };
    if (interface != "lo" && std::ranges::none_of(interfaces(), is_infiniband)) {
      set_for_nccl("NCCL_SOCKET_IFNAME", "=" + interface);
    }
  }
  if (!layout.locked_out.empty()) {
    settings.remarks +=
        concat("\nThe processes of ", layout.locked_out,
               " are locked out of each other's GPUs, which crashes NCCL's peer-to-peer path. ",
               set_for_nccl("NCCL_P2P_DISABLE", "1"),
               "\nWithout that path, a host's GPUs exchange through its memory and not over NVLink. For full "
               "speed, let each process see all the job's GPUs on its host: under Slurm, ask for "
               "--gpus-per-node in place of --gpus-per-task.");
  }
  if (!layout.sharing_by_mig.empty()) {
    settings.remarks +=
        concat("\nThe processes of ", layout.sharing_by_mig,
               " use MIG instances, which is experimental in NCCL. ", set_for_nccl(kSeveralRanksPerGpu, "1"));
  }
  return settings;
}

// The variable is from 2.30, but instances are known to work only from 2.31. A user who sets it may have
// preloaded a newer NCCL than the one that torch reports.
bool nccl_takes_mig(const Variables& variables, const std::vector<std::int64_t>& version) {
  if (variables.has(kSeveralRanksPerGpu)) return variables.text(kSeveralRanksPerGpu) != "0";
  return version.empty() || version >= std::vector<std::int64_t>{2, 31};
}

}  // namespace cgx::environments
