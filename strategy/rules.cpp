#include "strategy/rules.h"

#include <fnmatch.h>

#include <algorithm>
#include <stdexcept>

#include "ops/backend/edit_distance.h"
#include "ops/backend/variables.h"
#include "ops/collective/reduction.h"

namespace cgx::strategy {
namespace {

constexpr std::int64_t kDefaultBits = 4;
constexpr std::size_t kSuggestions = 3;

bool matches(const std::string& pattern, const std::string& name) {
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

std::string nearest_names(const std::string& pattern, std::vector<std::string> names) {
  std::ranges::stable_sort(names, {},
                           [&](const auto& name) { return backend::edit_distance(pattern, name); });
  names.resize(std::min(names.size(), kSuggestions));
  std::string text;
  for (const std::string& name : names) text += (text.empty() ? "'" : ", '") + name + "'";
  return text;
}

}  // namespace

Rules::Rules(const Arguments& arguments) : layer_min_size_(arguments.layer_min_size) {
  if (layer_min_size_ < 0) {
    throw std::invalid_argument("layer_min_size must be 0 or more, got " + std::to_string(layer_min_size_));
  }
  const auto variables = backend::CompressionVariables::read();
  std::optional<std::int64_t> block_size = arguments.block_size;
  if (!block_size && arguments.codec == codec::name_of(codec::Codec::kMinMax))
    block_size = variables.block_size;
  const std::int64_t bits = arguments.bits.value_or(variables.bits.value_or(kDefaultBits));
  default_ = codec::parse_settings(bits, arguments.codec, block_size);
  collective::check_block_size(block_size.value_or(0));

  for (std::size_t i = 0; i < arguments.patterns.size(); ++i) {
    const std::string& pattern = arguments.patterns[i];
    try {
      rules_.push_back(
          {pattern, codec::parse_settings(arguments.pattern_bits.at(i), arguments.codec, block_size)});
    } catch (const std::invalid_argument& error) {
      throw std::invalid_argument("layers['" + pattern + "']: " + error.what());
    }
  }
}

codec::Settings Rules::settings_for(const std::string& name, std::int64_t dimensions,
                                    std::int64_t numel) const {
  for (const Rule& rule : rules_) {
    if (matches(rule.pattern, name)) return rule.settings;
  }
  return dimensions < 2 || numel < layer_min_size_ ? codec::Settings{} : default_;
}

void Rules::check_patterns(const std::vector<std::string>& names) const {
  for (const Rule& rule : rules_) {
    if (std::ranges::any_of(names, [&](const auto& name) { return matches(rule.pattern, name); })) continue;
    throw std::invalid_argument("the pattern '" + rule.pattern +
                                "' in layers matches no parameter. The nearest " + "names are " +
                                nearest_names(rule.pattern, names));
  }
}

}  // namespace cgx::strategy
