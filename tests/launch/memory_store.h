#pragma once

#include <algorithm>
#include <condition_variable>
#include <map>
#include <mutex>

#include "base/store.h"
#include "base/text.h"

namespace cgx {

// A store for ranks that are threads.
struct Memory {
  std::mutex mutex;
  std::map<std::string, std::string> values;
  std::map<std::string, std::condition_variable> changed;
};

// One rank's connection to it, which counts its traffic and can be made to break.
class MemoryStore final : public Store {
 public:
  explicit MemoryStore(Memory& memory) : memory_(memory) {}

  void set(const std::string& key, const std::string& value) override {
    update(key, value, [&](std::string& held) { held = value; });
  }
  void append(const std::string& key, const std::string& value) override {
    update(key, value, [&](std::string& held) { held += value; });
  }
  void erase(const std::string& key) override {
    const std::lock_guard lock(memory_.mutex);
    memory_.values.erase(key);
  }
  std::string claim(const std::string& key, const std::string& value) override {
    return received(update(key, value, [&](std::string& held) { held = held.empty() ? value : held; }));
  }
  std::int64_t add(const std::string& key, std::int64_t amount) override {
    return std::stoll(
        update(key, "", [&](std::string& held) { held = concat(to_integer(held).value_or(0) + amount); }));
  }
  std::vector<std::string> get_all(const std::vector<std::string>& keys, Duration timeout) override {
    if (!dies_at.empty() && keys[0].ends_with(dies_at)) throw StoreLost("dead");
    std::unique_lock lock(memory_.mutex);
    ++requests;
    std::vector<std::string> values;
    for (const std::string& key : keys) {
      if (!memory_.changed[key].wait_for(lock, timeout, [&] { return memory_.values.contains(key); }))
        return {};
      values.push_back(received(memory_.values[key]));
    }
    return values;
  }

  std::size_t requests = 0;
  std::size_t bytes = 0;
  std::string dies_at;  // the end of a key

 private:
  std::string received(const std::string& value) {
    bytes += value.size();
    return value;
  }

  template <typename Change>
  std::string update(const std::string& key, const std::string& value, const Change& change) {
    const std::lock_guard lock(memory_.mutex);
    ++requests;
    bytes += value.size();
    change(memory_.values[key]);
    memory_.changed[key].notify_all();
    return memory_.values[key];
  }

  Memory& memory_;
};

}  // namespace cgx
