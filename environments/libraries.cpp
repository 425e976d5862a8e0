#include "environments/libraries.h"

#include <algorithm>
#include <cstdlib>

#include "base/socket.h"

namespace cgx::environments {
namespace {

constexpr const char* kSeveralRanksPerGpu = "NCCL_MULTI_RANK_GPU_ENABLE";

}  // namespace

Variables nccl_variables(const Variables& variables, std::initializer_list<std::string_view> names) {
  const std::string own_file =
      variables.text("NCCL_CONF_FILE").value_or(variables.text("HOME").value_or("") + "/.nccl.conf");
  const std::vector<std::string> lines =
      split(read_file(own_file) + "\n" + read_file("/etc/nccl.conf"), "\n");
  Variables::Map values;
  for (const std::string_view name : names) {
    // The first to set it wins.
    if (const std::optional<std::string> value = variables.text(name)) values.emplace(name, *value);
    for (const std::string& line : lines) {
      if (line.starts_with(concat(name, "="))) values.emplace(name, line.substr(name.size() + 1));
    }
  }
  return Variables(std::move(values));
}

NcclPaths nccl_paths(const Variables& variables) {
  const Variables set = nccl_variables(
      variables, {"NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL", "NCCL_MNNVL_ENABLE", "NCCL_CUMEM_ENABLE"});
  const bool within = set.hint("NCCL_P2P_DISABLE") != 1 && set.text("NCCL_P2P_LEVEL") != "LOC" &&
                      set.hint("NCCL_P2P_LEVEL") != 0;
  return {within, within && set.hint("NCCL_MNNVL_ENABLE") != 0 && set.hint("NCCL_CUMEM_ENABLE") != 0};
}

std::string remark_on_channels(const Variables& variables, std::int64_t most) {
  const Variables set = nccl_variables(variables, {"NCCL_MIN_NCHANNELS", "NCCL_MIN_NRINGS", "NCCL_MAX_CTAS"});
  for (const std::string_view name :
       {set.first_of({"NCCL_MIN_NCHANNELS", "NCCL_MIN_NRINGS"}), std::string_view("NCCL_MAX_CTAS")}) {
    if (set.hint(name) <= most) continue;
    return concat(name, "=", *set.text(name), " lifts the limit of ", most,
                  " channels for compressed traffic, so NCCL takes "
                  "about 12 MiB of the GPU for each channel and peer. If memory runs short, set it to ",
                  most);
  }
  return "";
}

void order_nccl_launches() {
  constexpr const char* kName = "NCCL_LAUNCH_ORDER_IMPLICIT";
  if (!nccl_variables({}, {kName}).has(kName))
    setenv(kName, "1", /*overwrite=*/1);  // NOLINT(concurrency-mt-unsafe)
}

LibrarySettings library_settings(const Variables& variables, const JobLayout& layout,
                                 const std::string& interface) {
  LibrarySettings settings;
  const auto set_for_nccl = [&](const std::string& name, const std::string& value) {
    if (nccl_variables(variables, {name}).has(name)) return name + " is set already, and is left as it is.";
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
  const Variables set = nccl_variables(variables, {kSeveralRanksPerGpu});
  if (set.has(kSeveralRanksPerGpu)) return set.text(kSeveralRanksPerGpu) != "0";
  return version.empty() || version >= std::vector<std::int64_t>{2, 31};
}

}  // namespace cgx::environments
