#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>

namespace cgx::environments {

using Clock = std::chrono::steady_clock;
using Duration = std::chrono::milliseconds;

// The connection to a store failed.
class StoreLost : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The part of c10d::Store that the roll call needs. Every method may throw StoreLost.
class Store {
 public:
  virtual ~Store() = default;

  virtual void set(const std::string& key, const std::string& value) = 0;
  virtual void append(const std::string& key, const std::string& value) = 0;

  // Sets the key unless it is set, and returns its value either way.
  virtual std::string claim(const std::string& key, const std::string& value) = 0;

  // Returns the new count.
  virtual std::int64_t add(const std::string& key, std::int64_t amount) = 0;

  // Returns nothing if the key is still unset after `patience`, which may be zero.
  virtual std::optional<std::string> get(const std::string& key, Duration patience) = 0;
};

}  // namespace cgx::environments
