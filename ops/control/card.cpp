#include "ops/control/card.h"

#include <unistd.h>

#include <array>
#include <charconv>
#include <climits>
#include <fstream>
#include <random>
#include <sstream>
#include <stdexcept>

#include "ops/codec/settings.h"
#include "ops/control/note.h"

namespace cgx::control {
namespace {

constexpr std::string_view kHexDigits = "0123456789abcdef";

// The first line of a card, in this and every later version.
std::string version_line() {
  return "lightning-cgx protocol " + std::to_string(kProtocolVersion) + ", packed format " +
         std::to_string(codec::kFormatVersion);
}

}  // namespace

Card Card::make(std::string terms, Endpoint endpoint) {
  std::random_device random;
  std::string token(kTokenLength, '0');
  for (char& digit : token) digit = kHexDigits[random() % kHexDigits.size()];
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), HOST_NAME_MAX);
  std::string machine;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> machine;
  return {std::move(terms), token, host.data(), machine, std::move(endpoint)};
}

std::string Card::serialize() const {
  std::ostringstream lines;
  lines << version_line() << '\n' << terms << '\n' << token << '\n' << host << '\n' << machine << '\n';
  lines << endpoint.address << '\n' << std::to_string(endpoint.port) << '\n';
  return lines.str();
}

Card Card::parse(std::string_view bytes) {
  std::istringstream lines(printable(bytes));
  std::string version;
  std::getline(lines, version);
  if (version.starts_with("lightning-cgx ") && version != version_line()) {
    throw std::runtime_error("has " + version + ", but this rank has " + version_line() +
                             ". Install the same version on every host");
  }
  Card card;
  std::string port;
  for (auto* field : {&card.terms, &card.token, &card.host, &card.machine, &card.endpoint.address, &port}) {
    std::getline(lines, *field);
  }
  std::from_chars(port.data(), port.data() + port.size(), card.endpoint.port);
  if (!lines || version != version_line() || card.token.size() != kTokenLength ||
      card.token.find_first_not_of(kHexDigits) != std::string::npos || card.endpoint.port < 1 ||
      card.endpoint.port > 65535) {
    throw std::runtime_error(
        "has a malformed entry in the store. Check that no other job uses the same port");
  }
  return card;
}

}  // namespace cgx::control
