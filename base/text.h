#pragma once

#include <chrono>
#include <cstdint>
#include <exception>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace cgx {

inline constexpr std::string_view kBlanks = " \t\r\n\v\f";

// Prints each part as a stream would. That is too slow for code that runs at every call.
template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

// As in "a, b, c", or "a, b and 7 more" if there are more than `most`.
std::string join(const std::vector<std::string>& items, std::string_view separator = ", ",
                 std::size_t most = SIZE_MAX);

std::string_view trim(std::string_view text);

// The pieces between any of `separators`, trimmed, without the empty ones.
std::vector<std::string> split(std::string_view text, std::string_view separators);

// Takes decimal digits with an optional minus, and nothing else.
std::optional<std::int64_t> to_integer(std::string_view text);

// Makes foreign text fit for a message: lines of printable ASCII, cut off after `limit` bytes.
std::string printable(std::string_view text, std::size_t limit = 80);

// As in "0-3, 7". Takes ascending numbers, and abridges a long list.
std::string describe_numbers(const std::vector<int>& numbers);

// As in "rank 2" or "ranks 0-3, 7".
std::string describe_ranks(const std::vector<int>& ranks);

// As in "1.5 s".
std::string describe_duration(std::chrono::milliseconds duration);

// As in "1 node" or "3 nodes".
std::string count_of(std::size_t count, std::string_view noun);

// An error's message, without the stack trace that torch appends.
std::string message_of(const std::exception& error);

// Levenshtein's distance, by which errors suggest the name that was meant.
std::size_t edit_distance(std::string_view from, std::string_view to);

// Sixteen random hexadecimal digits.
std::string random_token();

}  // namespace cgx
