#include "ops/group/config.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <stdexcept>
#include <string_view>

#include "base/variables.h"
#include "ops/codec/settings.h"
#include "ops/collective/reduction.h"

namespace cgx::group {
namespace {

constexpr const char* kBits = "CGX_COMPRESSION_QUANTIZATION_BITS";
constexpr const char* kBlockSize = "CGX_COMPRESSION_BUCKET_SIZE";
constexpr const char* kMinimalSize = "CGX_COMPRESSION_MINIMAL_SIZE";
constexpr const char* kSkipIncomplete = "CGX_COMPRESSION_SKIP_INCOMPLETE_BUCKETS";
constexpr const char* kScratch = "CGX_FUSION_BUFFER_SIZE_MB";
constexpr const char* kWithinHost = "CGX_INNER_COMMUNICATOR_TYPE";
constexpr const char* kBetweenHosts = "CGX_CROSS_COMMUNICATOR_TYPE";
constexpr const char* kHierarchy = "CGX_INTRA_BROADCAST";
constexpr const char* kCompressWithinHost = "CGX_INTRA_COMPRESS";
constexpr const char* kShareGpu = "CGX_SHARE_GPU";
constexpr const char* kCheckAgreement = "CGX_CHECK_AGREEMENT";
constexpr const char* kLivenessTimeout = "CGX_LIVENESS_TIMEOUT";

constexpr std::array kKnownVariables = {
    kBits,         kBlockSize, kMinimalSize,        kSkipIncomplete, kScratch,         kWithinHost,
    kBetweenHosts, kHierarchy, kCompressWithinHost, kCheckAgreement, kLivenessTimeout, kShareGpu,
    "CGX_CUDA",    "CGX_MPI",  "CGX_SELF_LAUNCH"};

constexpr std::array<std::string_view, 4> kCommunicatorNames = {"unset", "SHM", "MPI", "NCCL"};

// These refuse in the words and with the type of a bad argument, which a CGX_ variable stands for.
[[noreturn]] void refuse(const char* name, const std::string& allowed) {
  throw std::invalid_argument(
      concat(name, " must be ", allowed, ", got '", printable(Variables().text(name).value_or("")), "'"));
}

std::optional<std::int64_t> integer(const char* name, std::int64_t least, std::int64_t most,
                                    const char* allowed = nullptr) {
  try {
    return Variables().integer(name, least, most);
  } catch (const Refusal&) {
    refuse(name, allowed != nullptr ? allowed : concat("an integer from ", least, " to ", most));
  }
}

std::optional<bool> flag(const char* name) {
  const std::optional<std::int64_t> value = integer(name, 0, 1, "0 or 1");
  return value ? std::optional(*value == 1) : std::nullopt;
}

Communicator communicator(const char* name, bool within_host) {
  std::optional<std::string> text = Variables().text(name);
  if (!text) return Communicator::kDefault;
  std::ranges::transform(*text, text->begin(), [](unsigned char letter) { return std::toupper(letter); });
  if (*text == "SHM" && within_host) return Communicator::kSharedMemory;
  if (*text == "MPI") return Communicator::kMpi;
  if (*text == "NCCL") return Communicator::kNccl;
  refuse(name, within_host ? "SHM, MPI or NCCL" : "MPI or NCCL");
}

}  // namespace

Config Config::read() {
  Config config;
  if (const auto mebibytes = integer(kScratch, 1, 1 << 16)) config.scratch_bytes = *mebibytes << 20;
  config.within_host = communicator(kWithinHost, true);
  config.between_hosts = communicator(kBetweenHosts, false);
  config.hierarchy = flag(kHierarchy).value_or(true);
  config.compress_within_host = flag(kCompressWithinHost);
  config.share_gpu = flag(kShareGpu).value_or(false);
  config.check_agreement = flag(kCheckAgreement).value_or(true);
  if (const auto seconds = integer(kLivenessTimeout, 1, 1'000'000'000)) {
    config.liveness_timeout = std::chrono::seconds(*seconds);
  }
  return config;
}

std::string Config::describe() const {
  std::string text;
  const auto add = [&](const char* name, std::string_view value) {
    text.append(text.empty() ? "" : " ").append(name).append("=").append(value);
  };
  add(kScratch, std::to_string(scratch_bytes >> 20));
  add(kWithinHost, kCommunicatorNames[static_cast<int>(within_host)]);
  add(kBetweenHosts, kCommunicatorNames[static_cast<int>(between_hosts)]);
  add(kHierarchy, hierarchy ? "1" : "0");
  add(kCompressWithinHost, !compress_within_host ? "unset" : *compress_within_host ? "1" : "0");
  add(kShareGpu, share_gpu ? "1" : "0");
  add(kCheckAgreement, check_agreement ? "1" : "0");
  add(kLivenessTimeout, std::to_string(liveness_timeout.count() / 1000));
  return text;
}

CompressionVariables CompressionVariables::read() {
  constexpr const char* kAllowedBits = "from 1 to 8, or 32 for exact";
  CompressionVariables variables;
  variables.bits = integer(kBits, 1, codec::kExactBits, kAllowedBits);
  if (variables.bits > 8 && variables.bits != codec::kExactBits) refuse(kBits, kAllowedBits);
  variables.block_size = integer(kBlockSize, 1, collective::kMaxBlockSize);
  variables.minimal_size =
      std::max(variables.minimal_size, integer(kMinimalSize, 0, std::int64_t{1} << 62).value_or(0));
  variables.skip_incomplete_block = flag(kSkipIncomplete).value_or(false);
  return variables;
}

std::vector<std::string> variable_warnings() {
  std::vector<std::string> warnings;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view assignment = *entry;
    const std::string name(assignment.substr(0, assignment.find('=')));
    std::string upper = name;
    for (char& letter : upper) letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
    if (!upper.starts_with("CGX_") || std::ranges::count(kKnownVariables, name) > 0) continue;
    const char* nearest = *std::ranges::min_element(
        kKnownVariables, {}, [&](std::string_view known) { return edit_distance(upper, known); });
    warnings.push_back(printable(name) +
                       " is not a variable of lightning-cgx and has no effect. Did you mean " + nearest +
                       "?");
  }
  const Config config = Config::read();
  if (config.within_host == Communicator::kNccl) {
    warnings.push_back(std::string(kWithinHost) +
                       "=NCCL applies to CUDA tensors; CPU tensors use shared memory.");
  }
  if (config.within_host == Communicator::kSharedMemory) {
    warnings.push_back(std::string(kWithinHost) + "=SHM applies to CPU tensors; CUDA tensors use NCCL.");
  }
  if (config.between_hosts == Communicator::kNccl) {
    warnings.push_back(std::string(kBetweenHosts) + "=NCCL applies to CUDA tensors; CPU tensors use Gloo.");
  }
  return warnings;
}

}  // namespace cgx::group
