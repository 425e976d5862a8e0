// What a rescue must have in common with the run that goes on from it, and where that run goes on.

#include <torch/library.h>

#include <map>

#include "base/text.h"

namespace cgx::strategy {
namespace {

constexpr std::int64_t kRescueVersion = 1;
constexpr std::size_t kMostDifferences = 5;

// As in {"global_batch_size", "64"}.
using Traits = c10::Dict<std::string, std::string>;

void check_rescue(const std::string& path, std::int64_t version, const Traits& saved, const Traits& own) {
  TORCH_CHECK_VALUE(version > 0, "cgx: ", path,
                    " is not a rescue, as it has no entry of ours. Move it, or choose another rescue_dir");
  TORCH_CHECK_VALUE(version <= kRescueVersion, "cgx: the rescue ", path, " has version ", version,
                    ", and this lightning-cgx reads up to ", kRescueVersion, ". Upgrade it");
  std::map<std::string, std::pair<std::string, std::string>> both;
  for (const auto& trait : saved) both[trait.key()].first = trait.value();
  for (const auto& trait : own) both[trait.key()].second = trait.value();
  const auto show = [](const std::string& value) { return value.empty() ? "absent" : printable(value); };
  std::vector<std::string> differences;
  for (const auto& [name, values] : both) {
    if (values.first == values.second) continue;
    differences.push_back(
        concat(printable(name), " is ", show(values.first), " there and ", show(values.second), " here"));
  }
  TORCH_CHECK_VALUE(differences.empty(), "cgx: the rescue ", path,
                    " is of another model or run: ", join(differences, "; ", kMostDifferences),
                    ". Give each run a rescue_dir of its own, or delete the file to start afresh. To go on "
                    "from it all the same, move it and pass it as ckpt_path");
}

// On another number of ranks an epoch may have another length. Returns the whole step at the same part of it.
std::int64_t batch_to_resume_at(std::int64_t batch, std::int64_t saved_length, std::int64_t length,
                                std::int64_t accumulation) {
  return batch == saved_length ? length : batch * length / saved_length / accumulation * accumulation;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cgx, library) {
  library.def("_rescue_version", [] { return kRescueVersion; });
  library.def("_check_rescue", check_rescue);
  library.def("_batch_to_resume_at", batch_to_resume_at);
}

}  // namespace cgx::strategy
