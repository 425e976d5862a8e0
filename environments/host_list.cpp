#include "environments/host_list.h"

#include <algorithm>
#include <unordered_set>

namespace cgx::environments {
namespace {

using Names = std::vector<std::string>;

constexpr std::size_t kMaxDigits = 18;

class Expander {
 public:
  Expander(std::string_view name, std::string_view text) : name_(name), text_(text), rest_(text) {}

  Names expand() {
    Names hosts;
    while (!rest_.empty()) {
      if (at_separator()) {
        rest_.remove_prefix(1);
        continue;
      }
      const Names names = take_pattern();
      check_count(hosts.size() + names.size());
      hosts.insert(hosts.end(), names.begin(), names.end());
    }
    if (hosts.empty()) refuse("it names no host");
    return hosts;
  }

 private:
  bool at_separator() const { return rest_[0] == ',' || kBlanks.find(rest_[0]) != std::string_view::npos; }

  // A pattern alternates literal text and bracketed ranges. The last range counts fastest.
  Names take_pattern() {
    Names names = {""};
    while (!rest_.empty() && !at_separator()) {
      const Names endings = rest_[0] == '[' ? take_ranges() : Names{take_literal()};
      check_count(names.size() * endings.size());
      Names longer;
      longer.reserve(names.size() * endings.size());
      for (const auto& start : names) {
        for (const auto& ending : endings) {
          if (start.size() + ending.size() > kLongestHostName) refuse("a name in it is too long");
          longer.push_back(start + ending);
        }
      }
      names = std::move(longer);
    }
    return names;
  }

  std::string take_literal() {
    std::string literal;
    for (; !rest_.empty() && !at_separator() && rest_[0] != '['; rest_.remove_prefix(1)) literal += rest_[0];
    if (!is_host_name(literal)) refuse(concat("'", printable(literal), "' cannot be part of a host's name"));
    return literal;
  }

  Names take_ranges() {
    const auto close = rest_.find(']');
    if (close == std::string_view::npos) refuse("a '[' is never closed");
    Names numbers;
    for (const std::string& range : split(rest_.substr(1, close - 1), ",")) add_range(range, numbers);
    if (numbers.empty()) refuse("a pair of brackets is empty");
    rest_.remove_prefix(close + 1);
    return numbers;
  }

  void add_range(std::string_view range, Names& numbers) const {
    const auto dash = range.find('-');
    const auto low_text = range.substr(0, dash);
    const auto low = to_integer(low_text);
    const auto high = dash == std::string_view::npos ? low : to_integer(range.substr(dash + 1));
    if (!low || !high || *high < *low || low_text.size() > kMaxDigits) {
      refuse(concat("'", printable(range), "' is not a number or an ascending range"));
    }
    const auto count = static_cast<std::size_t>(*high - *low) + 1;
    check_count(numbers.size() + count);
    for (std::size_t step = 0; step < count; ++step) {
      const auto digits = std::to_string(*low + step);
      numbers.push_back(std::string(low_text.size() - std::min(low_text.size(), digits.size()), '0') +
                        digits);
    }
  }

  void check_count(std::size_t count) const {
    if (count > kMaxWorldSize) refuse(concat("it names more than ", kMaxWorldSize, " hosts"));
  }

  [[noreturn]] void refuse(const std::string& reason) const {
    throw Refusal(name_, " is '", printable(text_), "', which is not a valid host list: ", reason, ".");
  }

  std::string_view name_;
  std::string_view text_;
  std::string_view rest_;
};

// Cuts off a comment, and the options that begin with the first "key=" or "key =".
std::string_view without_options(std::string_view line) {
  line = line.substr(0, line.find('#'));
  const auto equals = line.find('=');
  if (equals == std::string_view::npos) return line;
  const std::string_view before = trim(line.substr(0, equals));
  const auto key = before.find_last_of(" \t:,");
  return key == std::string_view::npos ? line : before.substr(0, key);
}

}  // namespace

std::string_view short_name(std::string_view host) {
  const bool is_number = host.find_first_not_of("0123456789.") == std::string_view::npos;
  return is_number ? host : host.substr(0, host.find('.'));
}

Names expand_host_list(std::string_view name, std::string_view text) {
  return Expander(name, text).expand();
}

Names listed_hosts(std::string_view name, const Names& words) {
  for (const auto& word : words) {
    if (!is_host_name(word))
      throw Refusal(name, " lists '", printable(word), "', which is not a host's name.");
  }
  return distinct(words);
}

Names hosts_in_file(std::string_view name, std::string_view text) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  Names words;
  for (const std::string& line : split(text, "\r\n")) {
    if (line.find("::") < line.find('#'))
      throw Refusal(name, " lists '", printable(line), "', but must give a host's name or IPv4 address.");
    const std::size_t start = words.size();
    for (const std::string& word : split(without_options(line), " \t,:")) {
      const bool counts_slots = words.size() > start && to_integer(word);
      if (!counts_slots) words.push_back(word.substr(word.find('@') + 1));  // Hydra and Open MPI take "user@"
    }
  }
  return listed_hosts(name, words);
}

Names read_host_file(const Variables& variables, std::string_view name) {
  constexpr std::size_t kLongestPath = 4096;
  const auto path = variables.text(name);
  if (!path) return {};
  const std::string file = concat(name, " (", printable(*path, kLongestPath), ")");
  Names hosts = hosts_in_file(file, read_file(*path));
  if (hosts.empty())
    throw Refusal(file, " lists no host, or cannot be read here. Mend it, or set MASTER_ADDR.");
  return hosts;
}

Names distinct(const Names& hosts) {
  std::unordered_set<std::string_view> seen;
  Names result;
  for (const auto& host : hosts) {
    if (seen.insert(host).second) result.push_back(host);
  }
  return result;
}

}  // namespace cgx::environments
