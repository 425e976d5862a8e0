#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/record.h"

namespace cgx::strategy {

// The ranks of a run, as a Step sees them. Nothing that they exchange here waits for a GPU.
class Team {
 public:
  // Some of the ranks. A GroupTeam numbers further ones.
  enum class Scope : std::uint8_t {
    kWorld,
    kHost,  // the ranks that still average their gradients while hosts train apart
  };

  using Replies = std::vector<std::optional<Blob>>;  // by rank within the scope

  // What the ranks have sent at one place.
  class Exchange {
   public:
    virtual ~Exchange() = default;
    virtual bool has_arrived() const = 0;
    // Any rank may wait alone. Throws the group's fault.
    virtual Replies wait() = 0;
  };
  using ExchangePtr = std::shared_ptr<Exchange>;

  virtual ~Team() = default;

  // Of the world.
  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual std::vector<int> lost_ranks() const = 0;

  // All ranks must call this, and none waits. `place` is as in "after a batch".
  virtual ExchangePtr exchange(Scope scope, const std::string& place, Blob record) = 0;
};

// Waits for every rank's record.
template <typename T>
std::vector<T> read_all(Team::Exchange& exchange) {
  std::vector<T> values;
  for (const std::optional<Blob>& reply : exchange.wait()) {
    // The group itself says more, unless CGX_CHECK_AGREEMENT has stopped it from comparing calls.
    if (!reply) throw std::runtime_error("cgx: the ranks made different calls");
    values.push_back(from_blob<T>(*reply));
  }
  return values;
}

}  // namespace cgx::strategy
