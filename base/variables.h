#pragma once

#include <functional>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "base/text.h"

namespace cgx {

// Input that the job must not go ahead with. The message gives the cause and the fix.
struct Refusal : std::runtime_error {
  template <typename... Parts>
  explicit Refusal(std::string_view first, const Parts&... rest)
      : std::runtime_error(concat(first, rest...)) {}
};

// More processes or hosts than this is a mistake, which must not cost memory or a wait.
inline constexpr int kMaxWorldSize = 1 << 17;
inline constexpr int kMaxPort = 65535;
inline constexpr std::size_t kLongestHostName = 253;

struct Address {
  std::string host;  // a name or a number; IPv6 has no brackets
  std::optional<int> port;
};

bool is_host_name(std::string_view text);

// The parsers throw a Refusal that calls the value `name`.
std::int64_t parse_integer(std::string_view name, std::string_view text, std::int64_t low, std::int64_t high);

// Takes "host", "host:port", "::1", "[::1]" and "[::1]:port".
Address parse_address(std::string_view name, std::string_view text);

// The start of a file, or nothing if it cannot be read.
std::string read_file(const std::string& path);

// Environment variables, or values that stand for them. Blanks around a value are dropped, and an empty value
// counts as unset.
class Variables {
 public:
  using Map = std::map<std::string, std::string, std::less<>>;

  // This process's, as they are when each is asked for.
  Variables() = default;
  explicit Variables(Map values) : values_(std::move(values)) {}

  bool has(std::string_view name) const { return text(name).has_value(); }
  std::optional<std::string> text(std::string_view name) const;

  template <typename Integer>
  std::optional<Integer> integer(std::string_view name, Integer low, Integer high) const {
    const std::optional<std::string> value = text(name);
    return value ? std::optional<Integer>(parse_integer(name, *value, low, high)) : std::nullopt;
  }
  std::optional<int> index(std::string_view name) const { return integer(name, 0, kMaxWorldSize - 1); }
  std::optional<int> count(std::string_view name) const { return integer(name, 1, kMaxWorldSize); }
  std::optional<int> port(std::string_view name) const { return integer(name, 1, kMaxPort); }
  std::optional<Address> address(std::string_view name) const;

  // For a variable that is only a hint: nothing, where the others would throw.
  std::optional<std::int64_t> hint(std::string_view name) const {
    return to_integer(text(name).value_or(""));
  }
  std::optional<int> hint(std::string_view name, int low, int high) const {
    const std::optional<std::int64_t> value = hint(name);
    return value >= low && value <= high ? std::optional(static_cast<int>(*value)) : std::nullopt;
  }
  std::optional<int> index_hint(std::string_view name) const { return hint(name, 0, kMaxWorldSize - 1); }
  std::optional<int> count_hint(std::string_view name) const { return hint(name, 1, kMaxWorldSize); }

  // The pieces of a list, as `split` gives them.
  std::vector<std::string> list(std::string_view name, std::string_view separators = ",") const {
    return split(text(name).value_or(""), separators);
  }

  // The text of the file that a variable names, or nothing if it cannot be read from here.
  std::string file(std::string_view name) const { return read_file(text(name).value_or("")); }

  // The first of `names` that is set, or else the last.
  std::string_view first_of(std::initializer_list<std::string_view> names) const;

 private:
  std::optional<Map> values_;
};

}  // namespace cgx
