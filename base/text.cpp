#include "base/text.h"

#include <algorithm>
#include <charconv>
#include <numeric>
#include <random>
#include <utility>

namespace cgx {

std::string join(const std::vector<std::string>& items, std::string_view separator, std::size_t most) {
  std::string text;
  for (std::size_t i = 0; i < std::min(items.size(), most); ++i)
    text.append(i > 0 ? separator : "") += items[i];
  return items.size() > most ? concat(text, " and ", items.size() - most, " more") : text;
}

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
  const auto is_unprintable = [](unsigned char byte) { return byte != '\n' && (byte < ' ' || byte > '~'); };
  std::ranges::replace_if(result, is_unprintable, '?');
  return text.size() > limit ? result + "..." : result;
}

std::string describe_numbers(const std::vector<int>& numbers) {
  constexpr int kMostRuns = 12;
  std::string text;
  std::size_t first = 0;
  for (int run = 0; first < numbers.size(); ++run) {
    if (run == kMostRuns) return concat(text, " and ", numbers.size() - first, " more");
    std::size_t last = first;
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    text += concat(run > 0 ? ", " : "", numbers[first]);
    if (last > first) text += concat("-", numbers[last]);
    first = last + 1;
  }
  return text;
}

std::string describe_ranks(const std::vector<int>& ranks) {
  return (ranks.size() == 1 ? "rank " : "ranks ") + describe_numbers(ranks);
}

std::string describe_duration(std::chrono::milliseconds duration) {
  return concat(std::chrono::duration<double>(duration).count(), " s");
}

std::string count_of(std::size_t count, std::string_view noun) {
  return concat(count, " ", noun, count == 1 ? "" : noun.ends_with('s') ? "es" : "s");
}

std::string message_of(const std::exception& error) {
  const std::string_view text = error.what();
  return std::string(text.substr(0, text.find("\nException raised from")));
}

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

std::string random_token() {
  std::random_device source;
  std::string token(16, '0');
  for (char& digit : token) digit = "0123456789abcdef"[source() % 16];
  return token;
}

}  // namespace cgx
