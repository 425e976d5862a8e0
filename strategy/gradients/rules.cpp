#include "strategy/gradients/rules.h"

#include <fnmatch.h>

#include <algorithm>
#include <stdexcept>

#include "base/text.h"
#include "ops/collective/reduction.h"
#include "ops/group/config.h"

namespace cgx::strategy {
namespace {

constexpr int kMostBits = 8;  // of a codec
constexpr std::size_t kSuggestions = 3;

bool matches_any(const std::string& pattern, const std::vector<std::string>& names) {
  const std::string glob = plain_name(pattern);
  return std::ranges::any_of(names,
                             [&](const auto& name) { return fnmatch(glob.c_str(), name.c_str(), 0) == 0; });
}

std::string nearest_names(const std::string& pattern, const std::vector<std::string>& names) {
  // Only as much of a name as the pattern spells out counts first, or short names would always be nearest.
  std::string letters = pattern;
  std::erase(letters, '*');
  const auto distance = [&](const std::string& name) {
    std::size_t best = letters.size();
    for (std::size_t start = 0; start < name.size(); ++start) {
      best = std::min(best, edit_distance(letters, name.substr(start, letters.size())));
    }
    return std::pair(best, edit_distance(pattern, name));
  };
  std::vector<std::pair<std::pair<std::size_t, std::size_t>, std::string>> ranked;
  ranked.reserve(names.size());
  for (const std::string& name : names) ranked.emplace_back(distance(name), name);
  std::ranges::sort(ranked);
  ranked.resize(std::min(ranked.size(), kSuggestions));
  std::string text;
  for (const auto& [_, name] : ranked) text += (text.empty() ? "'" : ", '") + name + "'";
  return text;
}

}  // namespace

std::string plain_name(std::string name) {
  constexpr std::string_view kWrapper = "_orig_mod.";
  for (auto at = name.find(kWrapper); at != std::string::npos; at = name.find(kWrapper)) {
    name.erase(at, kWrapper.size());
  }
  return name;
}

Rules::Rules(const Arguments& arguments)
    : codec_(arguments.codec), block_size_(arguments.block_size), layer_min_size_(arguments.layer_min_size) {
  if (layer_min_size_ < 0) {
    throw std::invalid_argument("layer_min_size must be 0 or more, got " + std::to_string(layer_min_size_));
  }
  const auto variables = group::CompressionVariables::read();
  if (!block_size_ && codec_ == codec::name_of(codec::Codec::kMinMax)) block_size_ = variables.block_size;
  follows_optimizers_ = arguments.chooses_bits || !(arguments.bits || variables.bits);
  set_bits(follows_optimizers_ ? kDefaultBits : arguments.bits.value_or(variables.bits.value_or(0)));
  collective::check_block_size(block_size_.value_or(0));

  for (std::size_t i = 0; i < arguments.patterns.size(); ++i) {
    const std::string& pattern = arguments.patterns[i];
    try {
      rules_.push_back({pattern, codec::parse_settings(arguments.pattern_bits.at(i), codec_, block_size_)});
    } catch (const std::invalid_argument& error) {
      throw std::invalid_argument("layers['" + pattern + "']: " + error.what());
    }
  }
}

void Rules::set_bits(std::int64_t bits) {
  default_ = codec::parse_settings(bits, codec_, block_size_);
}

codec::Settings Rules::settings_for(const std::vector<std::string>& names, std::int64_t dimensions,
                                    std::int64_t numel, Update update) const {
  for (const Rule& rule : rules_) {
    if (matches_any(rule.pattern, names)) return rule.settings;
  }
  if (dimensions < 2 || numel < layer_min_size_) return {};
  if (!follows_optimizers_ || default_.exact()) return default_;
  return codec::parse_settings(std::min(default_.bits + extra_bits(update), kMostBits), codec_, block_size_);
}

void Rules::check_patterns(const std::vector<std::string>& names) const {
  for (const Rule& rule : rules_) {
    if (matches_any(rule.pattern, names)) continue;
    throw std::invalid_argument("the pattern '" + rule.pattern +
                                "' in layers matches no parameter. The nearest names are " +
                                nearest_names(rule.pattern, names));
  }
}

}  // namespace cgx::strategy
