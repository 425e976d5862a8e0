#pragma once

// The one form of all that ranks tell each other apart from tensors, over a socket or through the store.
//
// A number is written in decimal and followed by a blank, and a double as the number that its bits make. A
// string or a vector is its size and its contents, and a variant its index and its value. A struct is the
// members that its `fields()` ties; if it has `is_valid()`, reading checks that. A record is the number of
// its bytes, the protocol's version and a value.
//
// The bytes may come from anybody, so reading trusts nothing, and makes every string printable.

#include <array>
#include <bit>
#include <cstddef>
#include <stdexcept>
#include <tuple>
#include <variant>
#include <vector>

#include "base/text.h"

namespace cgx {

// Counts the changes to any record, and to the keys in the store.
inline constexpr int kProtocolVersion = 4;

// A longer string is cut off.
inline constexpr std::size_t kLongestText = 4000;

// Travels as it is, unlike a string.
using Blob = std::vector<std::byte>;

struct MalformedRecord : std::runtime_error {
  MalformedRecord() : std::runtime_error("a malformed record") {}
};

namespace record {

inline constexpr std::size_t kLongestNumber = 20;
inline constexpr std::size_t kLongestRecord = 64 << 20;

inline void require(bool condition) {
  if (!condition) throw MalformedRecord();
}

template <typename T>
void write(std::string& bytes, const T& value) {
  if constexpr (std::is_same_v<T, double>) {
    write(bytes, std::bit_cast<std::int64_t>(value));
  } else if constexpr (std::is_scalar_v<T>) {
    bytes.append(std::to_string(static_cast<std::int64_t>(value))) += ' ';
  } else if constexpr (std::is_same_v<T, std::string>) {
    write(bytes, value.size());
    bytes += value;
  } else if constexpr (std::is_same_v<T, Blob>) {
    write(bytes, value.size());
    bytes.append(reinterpret_cast<const char*>(value.data()), value.size());
  } else if constexpr (requires { value.size(); }) {
    write(bytes, value.size());
    for (const auto& element : value) write(bytes, element);
  } else if constexpr (requires { value.index(); }) {
    write(bytes, value.index());
    std::visit([&](const auto& held) { write(bytes, held); }, value);
  } else {
    std::apply([&](const auto&... field) { (write(bytes, field), ...); }, const_cast<T&>(value).fields());
  }
}

template <typename Number>
Number read_number(std::string_view& bytes) {
  const std::size_t end = bytes.find(' ');
  const std::optional<std::int64_t> number = to_integer(bytes.substr(0, end));
  if (!number || end > kLongestNumber) throw MalformedRecord();
  require(static_cast<std::int64_t>(static_cast<Number>(*number)) == *number);
  bytes.remove_prefix(end + 1);
  return static_cast<Number>(*number);
}

template <typename... Types>
void select(std::variant<Types...>& value, std::size_t index) {
  require(index < sizeof...(Types));
  value = std::array<std::variant<Types...>, sizeof...(Types)>{Types{}...}[index];
}

template <typename T>
void read(std::string_view& bytes, T& value) {
  if constexpr (std::is_same_v<T, double>) {
    value = std::bit_cast<double>(read_number<std::int64_t>(bytes));
  } else if constexpr (std::is_scalar_v<T>) {
    value = read_number<T>(bytes);
  } else if constexpr (std::is_same_v<T, std::string>) {
    const auto size = read_number<std::size_t>(bytes);
    require(size <= bytes.size());
    value = printable(bytes.substr(0, size), kLongestText);
    bytes.remove_prefix(size);
  } else if constexpr (std::is_same_v<T, Blob>) {
    const auto size = read_number<std::size_t>(bytes);
    require(size <= bytes.size());
    const auto* const first = reinterpret_cast<const std::byte*>(bytes.data());
    value.assign(first, first + size);
    bytes.remove_prefix(size);
  } else if constexpr (requires { value.size(); }) {
    for (auto left = read_number<std::size_t>(bytes); left > 0; --left) read(bytes, value.emplace_back());
  } else if constexpr (requires { value.index(); }) {
    select(value, read_number<std::size_t>(bytes));
    std::visit([&](auto& held) { read(bytes, held); }, value);
  } else {
    std::apply([&](auto&... field) { (read(bytes, field), ...); }, value.fields());
    if constexpr (requires { value.is_valid(); }) require(value.is_valid());
  }
}

}  // namespace record

template <typename T>
std::string to_record(const T& value) {
  std::string body;
  record::write(body, kProtocolVersion);
  record::write(body, value);
  return std::to_string(body.size()) + ' ' + body;
}

// Takes the first record off a stream's `bytes`, unless more of it has yet to come. Throws MalformedRecord.
template <typename T>
std::optional<T> take_record(std::string_view& bytes) {
  if (bytes.size() <= record::kLongestNumber && bytes.find(' ') == std::string_view::npos)
    return std::nullopt;
  std::string_view rest = bytes;
  const auto size = record::read_number<std::size_t>(rest);
  record::require(size <= record::kLongestRecord);
  if (rest.size() < size) return std::nullopt;
  std::string_view body = rest.substr(0, size);
  record::require(record::read_number<int>(body) == kProtocolVersion);
  T value{};
  record::read(body, value);
  record::require(body.empty());
  bytes = rest.substr(size);
  return value;
}

// For `bytes` that must be one whole record. Throws MalformedRecord.
template <typename T>
T from_record(std::string_view bytes) {
  std::optional<T> value = take_record<T>(bytes);
  if (!value || !bytes.empty()) throw MalformedRecord();
  return std::move(*value);
}

// The same for a record that travels within another.
template <typename T>
Blob to_blob(const T& value) {
  const std::string record = to_record(value);
  const auto* const first = reinterpret_cast<const std::byte*>(record.data());
  return {first, first + record.size()};
}

template <typename T>
T from_blob(const Blob& blob) {
  return from_record<T>({reinterpret_cast<const char*>(blob.data()), blob.size()});
}

}  // namespace cgx
