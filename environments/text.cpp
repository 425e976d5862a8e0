#include "environments/text.h"

#include <algorithm>
#include <charconv>

namespace cgx::environments {

std::string_view trim(std::string_view text) {
  const auto first = text.find_first_not_of(kBlanks);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kBlanks) - first + 1);
}

std::vector<std::string> split(std::string_view text, std::string_view separators) {
  std::vector<std::string> pieces;
  while (!text.empty()) {
    const auto end = std::min(text.find_first_of(separators), text.size());
    if (const auto piece = trim(text.substr(0, end)); !piece.empty()) pieces.emplace_back(piece);
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return pieces;
}

std::optional<std::int64_t> to_integer(std::string_view text) {
  std::int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

std::string printable(std::string_view text, std::size_t limit) {
  std::string result(text.substr(0, limit));
  // Bytes above ASCII go too: Python would fail to decode a message with a broken sequence.
  const auto unprintable = [](unsigned char c) { return c < ' ' || c > '~'; };
  std::replace_if(result.begin(), result.end(), unprintable, '?');
  return text.size() > limit ? result + "..." : result;
}

std::string describe_numbers(const std::vector<int>& numbers) {
  constexpr int kMaxRuns = 12;
  std::string text;
  std::size_t first = 0;
  for (int run = 0; first < numbers.size(); ++run) {
    if (run == kMaxRuns) return join(text, " and ", numbers.size() - first, " more");
    std::size_t last = first;
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    text += join(run > 0 ? ", " : "", numbers[first]);
    if (last > first) text += join("-", numbers[last]);
    first = last + 1;
  }
  return text;
}

std::string describe_ranks(const std::vector<int>& ranks) {
  return (ranks.size() == 1 ? "rank " : "ranks ") + describe_numbers(ranks);
}

std::string count_of(std::size_t count, std::string_view noun) {
  return join(count, " ", noun, count == 1 ? "" : noun.ends_with('s') ? "es" : "s");
}

}  // namespace cgx::environments
