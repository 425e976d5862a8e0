#include "environments/variables.h"

#include <arpa/inet.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>

#include "environments/host_list.h"
#include "environments/text.h"

namespace cgx::environments {
namespace {

bool is_ipv6(std::string_view text) {
  const auto zone = text.find('%');
  if (zone != std::string_view::npos && !is_host_name(text.substr(zone + 1))) return false;
  const std::string number(text.substr(0, zone));
  in6_addr parsed{};
  return number.find('\0') == std::string::npos && inet_pton(AF_INET6, number.c_str(), &parsed) == 1;
}

}  // namespace

int parse_integer(std::string_view name, std::string_view text, int low, int high) {
  const auto value = to_integer(trim(text));
  if (!value || *value < low || *value > high) {
    throw Refusal(name, " is '", printable(text), "', but must be a whole number from ", low, " to ", high,
                  ".");
  }
  return static_cast<int>(*value);
}

Address parse_address(std::string_view name, std::string_view text) {
  text = trim(text);
  if (is_ipv6(text)) return {std::string(text), std::nullopt};

  std::string_view host = text;
  std::optional<std::int64_t> port;
  if (const auto colon = text.rfind(':'); colon != std::string_view::npos && !text.ends_with(']')) {
    host = text.substr(0, colon);
    port = to_integer(text.substr(colon + 1)).value_or(0);
  }
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  if (!(bracketed ? is_ipv6(host) : is_host_name(host)) || (port && (*port < 1 || *port > kMaxPort))) {
    throw Refusal(name, " is '", printable(text), "', but must be one host's name or IP address.");
  }
  return {std::string(host), port};
}

Variables::Variables(const Map& values) {
  for (const auto& [name, value] : values) {
    if (!trim(value).empty()) values_.emplace(name, trim(value));
  }
}

Variables Variables::of_this_process() {
  Map values;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view line = *entry;
    if (const auto equals = line.find('='); equals != std::string_view::npos) {
      values.emplace(line.substr(0, equals), line.substr(equals + 1));
    }
  }
  return Variables(values);
}

std::optional<std::string> Variables::text(std::string_view name) const {
  const auto found = values_.find(name);
  return found == values_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<int> Variables::integer(std::string_view name, int low, int high) const {
  const auto value = text(name);
  return value ? std::optional(parse_integer(name, *value, low, high)) : std::nullopt;
}

std::optional<Address> Variables::address(std::string_view name) const {
  const auto value = text(name);
  return value ? std::optional(parse_address(name, *value)) : std::nullopt;
}

std::string Variables::file(std::string_view name) const {
  return read_file(text(name).value_or(""));
}

std::string_view Variables::first_of(std::initializer_list<std::string_view> names) const {
  return *std::find_if(names.begin(), names.end() - 1, [&](std::string_view name) { return has(name); });
}

std::string read_file(const std::string& path) {
  constexpr std::size_t kLimit = 64 << 20;
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return {};  // a pipe would block
  std::ifstream file(path, std::ios::binary);
  std::string text;
  std::array<char, 4096> chunk{};
  while (file && text.size() < kLimit) {
    file.read(chunk.data(), chunk.size());
    text.append(chunk.data(), file.gcount());
  }
  return text;
}

}  // namespace cgx::environments
