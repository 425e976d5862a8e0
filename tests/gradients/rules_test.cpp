// Which bits a parameter gets.

#include "strategy/gradients/rules.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <stdexcept>

namespace cgx::strategy {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

Rules::Arguments defaults() {
  return {{}, "hadamard", {}, 1024, {}, {}};
}

int bits_under(const Rules& rules, std::string_view optimizer, const std::string& name = "body.weight") {
  return rules.settings_for({name}, 2, 4096, optimizer_named(optimizer).update).bits;
}

TEST(Rules, GiveMoreBitsUnderAnyOptimizerThatIsNotKnownToDoWithout) {
  const Rules rules(defaults());
  for (const char* name : {"Adam", "AdamW", "SGD", "Adafactor", "Lion", "AdamWScheduleFree"})
    EXPECT_EQ(bits_under(rules, name), 4) << name;
  for (const char* name : {"Muon", "SOAP", "DistributedShampoo", "MuonWithAuxAdam", "AdamMini", "LBFGS", ""})
    EXPECT_EQ(bits_under(rules, name), 6) << name;
  EXPECT_EQ(rules.settings_for({"body.weight"}, 2, 4096, Update::kNone).bits, 4);
}

TEST(Rules, LeaveSmallAndFlatParametersExact) {
  const Rules rules(defaults());
  EXPECT_TRUE(rules.settings_for({"bias"}, 1, 4096, Update::kMatrix).exact());
  EXPECT_TRUE(rules.settings_for({"gate"}, 2, 1023, Update::kMatrix).exact());
}

TEST(Rules, KeepTheBitsThatTheUserHasGiven) {
  Rules::Arguments arguments = defaults();
  arguments.patterns = {"head.*", "head.weight"};
  arguments.pattern_bits = {3, 8};
  EXPECT_EQ(bits_under(Rules(arguments), "Muon", "head.weight"), 3);
  EXPECT_EQ(bits_under(Rules(arguments), "Muon"), 6);
  arguments.bits = 4;
  EXPECT_EQ(bits_under(Rules(arguments), "Muon"), 4);
}

TEST(Rules, TakeTheVariableAsGivenBitsUnlessTheyAreChosen) {
  Rules::Arguments arguments = defaults();
  setenv("CGX_COMPRESSION_QUANTIZATION_BITS", "3", 1);  // NOLINT(concurrency-mt-unsafe): there is one thread
  const Rules given(arguments);
  arguments.chooses_bits = true;
  const Rules chosen(arguments);
  unsetenv("CGX_COMPRESSION_QUANTIZATION_BITS");  // NOLINT(concurrency-mt-unsafe)
  EXPECT_EQ(bits_under(given, "Muon"), 3);
  EXPECT_EQ(bits_under(chosen, "Muon"), 6);
}

TEST(Rules, KeepTheExtraBitsAboveEachChoice) {
  Rules::Arguments arguments = defaults();
  arguments.chooses_bits = true;
  Rules rules(arguments);
  for (const auto& [choice, more] : {std::pair(2, 4), {3, 5}, {4, 6}, {8, 8}, {32, 32}}) {
    rules.set_bits(choice);
    EXPECT_EQ(bits_under(rules, "Adam"), choice);
    EXPECT_EQ(bits_under(rules, "Muon"), more);
  }
}

TEST(Rules, KeepTheCodecAndTheBlocksWithExtraBits) {
  Rules::Arguments arguments = defaults();
  arguments.codec = "minmax";
  arguments.block_size = 100;
  EXPECT_EQ(Rules(arguments).settings_for({"weight"}, 2, 4096, Update::kMatrix),
            (codec::Settings{codec::Codec::kMinMax, 6, 100}));
}

TEST(Rules, NameTheNearestParametersForAPatternThatMatchesNone) {
  Rules::Arguments arguments = defaults();
  arguments.patterns = {"haed.*"};
  arguments.pattern_bits = {8};
  const auto check = [&] { Rules(arguments).check_patterns({"body.weight", "head.weight"}); };
  EXPECT_THAT(check, ThrowsMessage<std::invalid_argument>(HasSubstr("nearest names are 'head.weight'")));
}

}  // namespace
}  // namespace cgx::strategy
