#pragma once

#include <coroutine>
#include <optional>
#include <utility>

namespace cgx {

// The result of a coroutine that yields values, as C++23's std::generator is.
template <typename T>
class Generator {
 public:
  struct promise_type {
    T value{};

    Generator get_return_object() { return Generator(Handle::from_promise(*this)); }
    std::suspend_always initial_suspend() { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    std::suspend_always yield_value(T yielded) {
      value = yielded;
      return {};
    }
    void return_void() {}
    void unhandled_exception() { throw; }
  };

  Generator() = default;
  Generator(Generator&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Generator& operator=(Generator other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Generator() {
    if (handle_) handle_.destroy();
  }

  // Runs the coroutine up to its next value, or to its end.
  std::optional<T> next() {
    if (!handle_ || handle_.done()) return std::nullopt;
    handle_.resume();
    return handle_.done() ? std::nullopt : std::optional(handle_.promise().value);
  }

 private:
  using Handle = std::coroutine_handle<promise_type>;

  explicit Generator(Handle handle) : handle_(handle) {}

  Handle handle_;
};

}  // namespace cgx
