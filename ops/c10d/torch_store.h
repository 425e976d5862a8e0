#pragma once

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/store.h"

namespace cgx {

// The TCPStore that `store` is, under any number of prefixes, or null.
inline const c10d::TCPStore* tcp_store_in(c10d::Store& store) {
  auto* const prefixed = dynamic_cast<c10d::PrefixStore*>(&store);
  return dynamic_cast<c10d::TCPStore*>(prefixed != nullptr ? prefixed->getUnderlyingNonPrefixStore().get()
                                                           : &store);
}

// torch's store behind our interface.
class TorchStore final : public Store {
 public:
  explicit TorchStore(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}

  // Turns whatever `call` throws into StoreLost.
  template <typename Function>
  static auto guarded(const Function& call) {
    try {
      return call();
    } catch (const std::exception& error) {
      throw StoreLost(error.what());
    }
  }

  void set(const std::string& key, const std::string& value) override {
    guarded([&] { store_->set(key, value); });
  }

  void append(const std::string& key, const std::string& value) override {
    guarded([&] { store_->append(key, {value.begin(), value.end()}); });
  }

  void erase(const std::string& key) override {
    guarded([&] { store_->deleteKey(key); });
  }

  std::string claim(const std::string& key, const std::string& value) override {
    std::string claimed = guarded([&] { return store_->compareSet(key, std::string(), value); });
    // torch's older server wakes nobody who waits for such a key, and a client cannot tell which server it
    // has.
    if (claimed == value && tcp_store_in(*store_) != nullptr) set(key, value);
    return claimed;
  }

  std::int64_t add(const std::string& key, std::int64_t amount) override {
    return guarded([&] { return store_->add(key, amount); });
  }

  std::vector<std::string> get_all(const std::vector<std::string>& keys, Duration timeout) override {
    return guarded([&] {
      try {
        if (timeout.count() > 0) store_->wait(keys, timeout);
      } catch (const c10::DistStoreError&) {
        // The time is up. A broken connection is another error, and would fail the check as well.
      }
      std::vector<std::string> values;
      if (!store_->check(keys)) return values;
      for (const auto& bytes : store_->multiGet(keys)) values.emplace_back(bytes.begin(), bytes.end());
      return values;
    });
  }

 private:
  const c10::intrusive_ptr<c10d::Store> store_;
};

}  // namespace cgx
