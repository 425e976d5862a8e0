#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace cgx::environments {

// More processes or hosts than this is a mistake, which must not cost memory or a wait.
inline constexpr int kMaxWorldSize = 1 << 17;
inline constexpr int kMaxPort = 65535;

struct Address {
  std::string host;  // a name or a number; IPv6 has no brackets
  std::optional<int> port;
};

// The parsers throw a Refusal that calls the value `name`.
int parse_integer(std::string_view name, std::string_view text, int low, int high);

// Takes "host", "host:port", "::1", "[::1]" and "[::1]:port".
Address parse_address(std::string_view name, std::string_view text);

// A snapshot of environment variables. Blanks around a value are dropped, and an empty value counts as unset.
class Variables {
 public:
  using Map = std::map<std::string, std::string, std::less<>>;

  explicit Variables(const Map& values);
  static Variables of_this_process();

  bool has(std::string_view name) const { return values_.contains(name); }
  std::optional<std::string> text(std::string_view name) const;
  std::optional<int> integer(std::string_view name, int low, int high) const;
  std::optional<int> index(std::string_view name) const { return integer(name, 0, kMaxWorldSize - 1); }
  std::optional<int> count(std::string_view name) const { return integer(name, 1, kMaxWorldSize); }
  std::optional<int> port(std::string_view name) const { return integer(name, 1, kMaxPort); }
  std::optional<Address> address(std::string_view name) const;

  // The text of the file that a variable names, or nothing if it cannot be read from here.
  std::string file(std::string_view name) const;

  // The first of `names` that is set, or else the last.
  std::string_view first_of(std::initializer_list<std::string_view> names) const;

 private:
  Map values_;
};

// The start of a file, or nothing if it cannot be read.
std::string read_file(const std::string& path);

}  // namespace cgx::environments
