#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/deadline.h"

namespace cgx {

// The connection to a store failed.
struct StoreLost : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// What we need of c10d::Store, the table of keys through which a job's processes find each other. Every
// method may throw StoreLost.
class Store {
 public:
  virtual ~Store() = default;

  virtual void set(const std::string& key, const std::string& value) = 0;
  virtual void append(const std::string& key, const std::string& value) = 0;
  virtual void erase(const std::string& key) = 0;

  // Sets the key unless it is set, and returns its value either way.
  virtual std::string claim(const std::string& key, const std::string& value) = 0;

  // Returns the new count.
  virtual std::int64_t add(const std::string& key, std::int64_t amount) = 0;

  // Returns the values, or nothing if one of the keys is still unset after `timeout`, which may be zero.
  virtual std::vector<std::string> get_all(const std::vector<std::string>& keys, Duration timeout) = 0;

  std::optional<std::string> get(const std::string& key, Duration timeout = {}) {
    const std::vector<std::string> values = get_all({key}, timeout);
    return values.empty() ? std::nullopt : std::optional(values[0]);
  }
};

}  // namespace cgx
