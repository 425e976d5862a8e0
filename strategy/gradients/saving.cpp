#include "strategy/gradients/saving.h"

#include <iomanip>

#include "base/text.h"

namespace cgx::strategy {
namespace {

constexpr double kLeastUsefulSaving = 1.1;

std::string size_in_words(double bytes) {
  const char* unit = "B";
  for (const char* larger : {"kB", "MB", "GB"}) {
    if (bytes < 999.5) break;
    bytes /= 1000;
    unit = larger;
  }
  return concat(std::setprecision(3), bytes, ' ', unit);
}

// Of `steps` steps, which are sent as `sent` bytes.
std::string describe_travel(const Bytes& bytes, double steps, const std::string& where, double sent) {
  const double saving = sent > 0 ? steps * (bytes.raw + bytes.exact) / sent : 1;
  const std::string beside =
      concat(" and ", size_in_words(steps * bytes.exact), bytes.is_sharded ? " of weights" : " of buffers");
  return concat(size_in_words(steps * bytes.raw), " of gradients", bytes.exact > 0 ? beside : "", " travel",
                where, " as ", size_in_words(sent), ", ", std::fixed,
                std::setprecision(saving < 99.95 ? 1 : 0), saving, "x fewer bytes");
}

}  // namespace

std::string describe_saving(const Bytes& bytes, const GivenOptions& given) {
  std::string each_step = "each step's " + describe_travel(bytes, 1, "", bytes.packed + bytes.exact);
  if (given.sync_every == 1) return each_step;
  // Buffers then stay within the host.
  std::string each_round =
      concat("every ", given.sync_every, " steps' ",
             describe_travel(bytes, static_cast<double>(given.sync_every),
                             bytes.is_one_host ? " between the ranks of this one host" : " between hosts",
                             bytes.packed));
  if (given.sync_warmup == 0) return each_round;
  return concat(each_round, "\n  until step ", given.sync_warmup, ", ", each_step);
}

std::string warning_about_exact_bytes(const Bytes& bytes) {
  const std::string cure = cure_for_exact_bytes(bytes);
  if (cure.empty()) return "";
  const bool is_futile = bytes.raw + bytes.exact < kLeastUsefulSaving * (bytes.packed + bytes.exact);
  if (bytes.is_sharded && !is_futile)
    return "";  // the weights of any sharded model outweigh packed gradients
  return concat(is_futile ? "compression cannot help, as " : "",
                bytes.is_sharded ? "FSDP's gathering of the weights" : "DDP's broadcast of the buffers",
                " costs more than the gradients: ", cure);
}

std::string cure_for_exact_bytes(const Bytes& bytes) {
  if (bytes.exact <= bytes.packed) return "";
  if (!bytes.is_sharded) return "pass broadcast_buffers=False, if the buffers never change";
  return bytes.is_one_host ? "make shard_size no larger than the model needs"
                           : "make shard_size no larger than a host, if the model fits there";
}

}  // namespace cgx::strategy
