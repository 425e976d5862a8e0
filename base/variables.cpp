#include "base/variables.h"

#include <arpa/inet.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>

namespace cgx {
namespace {

bool is_ipv6(std::string_view text) {
  const auto zone = text.find('%');
  if (zone != std::string_view::npos && !is_host_name(text.substr(zone + 1))) return false;
  const std::string number(text.substr(0, zone));
  in6_addr parsed{};
  return number.find('\0') == std::string::npos && inet_pton(AF_INET6, number.c_str(), &parsed) == 1;
}

}  // namespace

bool is_host_name(std::string_view text) {
  const auto is_allowed = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '-' ||
           c == '.' || c == '_';
  };
  return !text.empty() && text.size() <= kLongestHostName && std::ranges::all_of(text, is_allowed);
}

std::int64_t parse_integer(std::string_view name, std::string_view text, std::int64_t low,
                           std::int64_t high) {
  const auto value = to_integer(trim(text));
  if (!value || *value < low || *value > high) {
    throw Refusal(name, " is '", printable(text), "', but must be a whole number from ", low, " to ", high,
                  ".");
  }
  return *value;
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

std::optional<std::string> Variables::text(std::string_view name) const {
  std::string_view value;
  if (values_) {
    if (const auto found = values_->find(name); found != values_->end()) value = trim(found->second);
  } else if (const char* found = std::getenv(std::string(name).c_str())) {
    value = trim(found);
  }
  return value.empty() ? std::nullopt : std::optional<std::string>(value);
}

std::optional<Address> Variables::address(std::string_view name) const {
  const auto value = text(name);
  return value ? std::optional(parse_address(name, *value)) : std::nullopt;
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

}  // namespace cgx
