#pragma once

// The CGX_ environment variables. All are parsed here; docs/reference.md describes them. A malformed one
// throws std::invalid_argument with its name, its value and what is allowed.

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace cgx::group {

enum class Communicator : std::uint8_t { kDefault, kSharedMemory, kMpi, kNccl };

// Read when a group is created.
struct Config {
  std::int64_t scratch_bytes = std::int64_t{64} << 20;
  Communicator within_host = Communicator::kDefault;
  Communicator between_hosts = Communicator::kDefault;
  bool hierarchy = true;
  std::optional<bool> compress_within_host;
  bool share_gpu = false;
  bool check_agreement = true;
  std::chrono::milliseconds liveness_timeout = std::chrono::seconds(40);

  static Config read();

  bool wants_mpi() const { return within_host == Communicator::kMpi || between_hosts == Communicator::kMpi; }

  // The settings that all members of a group must share.
  std::string describe() const;
};

// torch_cgx's compression variables. Its users change them between calls, so each call reads them.
struct CompressionVariables {
  std::optional<std::int64_t> bits;
  std::optional<std::int64_t> block_size;
  std::int64_t minimal_size = 16;
  bool skip_incomplete_block = false;

  static CompressionVariables read();
};

// A sentence for each CGX_ variable that is set and will not do what its name says.
std::vector<std::string> variable_warnings();

}  // namespace cgx::group
