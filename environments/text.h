#pragma once

#include <cstdint>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace cgx::environments {

template <typename... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

// A launch that must not go ahead. The message gives the cause and the fix.
class Refusal : public std::runtime_error {
 public:
  template <typename... Parts>
  explicit Refusal(std::string_view first, const Parts&... rest) : std::runtime_error(join(first, rest...)) {}
};

inline constexpr std::string_view kBlanks = " \t\r\n\v\f";

std::string_view trim(std::string_view text);

// The pieces between any of `separators`, trimmed, without the empty ones.
std::vector<std::string> split(std::string_view text, std::string_view separators);

// Decimal digits with an optional minus, and nothing else.
std::optional<std::int64_t> to_integer(std::string_view text);

// Makes foreign text fit for a terminal: no control characters, and at most `limit` bytes.
std::string printable(std::string_view text, std::size_t limit = 80);

// As in "0-3, 7". Takes ascending numbers, and abridges a long list.
std::string describe_numbers(const std::vector<int>& numbers);

// As in "rank 2" or "ranks 0-3, 7".
std::string describe_ranks(const std::vector<int>& ranks);

// As in "1 node" or "3 nodes".
std::string count_of(std::size_t count, std::string_view noun);

}  // namespace cgx::environments
