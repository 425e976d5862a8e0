#include <gmock/gmock.h>

#include <iomanip>
#include <random>

#include "environments/host_list.h"
#include "environments/variables.h"
#include "tests/launch/refusal.h"

namespace cgx::environments {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using Names = std::vector<std::string>;

TEST(HostList, ExpandsSlurmsSyntax) {
  EXPECT_THAT(expand_host_list("L", "n[08-10,3],login"), ElementsAre("n08", "n09", "n10", "n3", "login"));
  EXPECT_THAT(expand_host_list("L", "r[1-2]-n[8-9]"), ElementsAre("r1-n8", "r1-n9", "r2-n8", "r2-n9"));
  EXPECT_THAT(expand_host_list("L", " n[9-10]-ib.x.org\nb,"),
              ElementsAre("n9-ib.x.org", "n10-ib.x.org", "b"));
  EXPECT_THAT(expand_host_list("L", "10.0.0.[1-2]"), ElementsAre("10.0.0.1", "10.0.0.2"));
}

TEST(HostList, RefusesWhatIsMalformedOrAbsurd) {
  for (const char* list : {"", ",", "n[", "n]", "n[]", "n[1-]", "n[-1]", "n[2-1]", "n[a]", "n[[1]]",
                           "n[1-2-3]", "n;ls", "n[0-999999999]", "n[0-9223372036854775807]",
                           "n[99999999999999999999]", "a[0-999]b[0-999]c[0-999]", "a[1-99999],b[1-99999]"}) {
    EXPECT_THAT(refusal_of([&] { expand_host_list("LIST", list); }),
                AllOf(HasSubstr("LIST"), HasSubstr(list)));
  }
}

// Builds a random list and its expansion side by side.
TEST(HostList, MatchesAnyListThatItsGrammarMakes) {
  std::mt19937 random(1);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int trial = 0; trial < 2000; ++trial) {
    std::string list;
    Names expected;
    for (int patterns = 1 + below(3); patterns > 0; --patterns) {
      Names names = {""};
      for (int parts = 1 + below(3); parts > 0; --parts) {
        const std::string literal = Names{"n", "gpu-", "r2.", "_"}[below(4)];
        Names endings;
        list += literal;
        const int ranges = below(3);
        for (int range = 0; range < ranges; ++range) {
          const auto padded = [width = below(4)](int n) {
            return join(std::setfill('0'), std::setw(width), n);
          };
          const int low = below(110);
          const int high = low + below(3);
          list += join(range == 0 ? "[" : ",", padded(low), high > low ? join("-", padded(high)) : "");
          for (int number = low; number <= high; ++number) endings.push_back(literal + padded(number));
        }
        if (ranges > 0) list += "]";
        if (ranges == 0) endings = {literal};
        Names longer;
        for (const auto& name : names) {
          for (const auto& ending : endings) longer.push_back(name + ending);
        }
        names = longer;
      }
      expected.insert(expected.end(), names.begin(), names.end());
      if (patterns > 1) list += ",";
    }
    ASSERT_EQ(expand_host_list("L", list), expected) << list;
  }
}

TEST(Values, AnyNumberInRangeSurvivesAnyBlanks) {
  std::mt19937 random(2);
  const auto blanks = [&] { return std::string(random() % 3, kBlanks[random() % kBlanks.size()]); };
  for (int trial = 0; trial < 2000; ++trial) {
    const int value = static_cast<int>(random() % (2 * kMaxWorldSize));
    const Variables variables({{"RANK", join(blanks(), value, blanks())}, {"EMPTY", blanks()}});
    EXPECT_FALSE(variables.has("EMPTY"));
    if (value < kMaxWorldSize) {
      ASSERT_EQ(variables.index("RANK"), value);
    } else {
      ASSERT_THAT(refusal_of([&] { variables.index("RANK"); }), HasSubstr(std::to_string(value)));
    }
  }
}

TEST(Values, OnlyWholeNumbersAreNumbers) {
  for (const char* text : {"x", "1x", "1 2", "1.0", "-1", "0x1", "1e3", "$RANK", "99999999999999999999999"}) {
    EXPECT_THAT(refusal_of([&] { parse_integer("RANK", text, 0, 9); }),
                AllOf(HasSubstr("RANK"), HasSubstr(text)));
  }
}

TEST(Values, AddressesComeInEveryForm) {
  const auto parsed = [](const char* text) {
    const Address address = parse_address("A", text);
    return join(address.host, " ", address.port.value_or(0));
  };
  EXPECT_EQ(parsed(" node1.example.org\n"), "node1.example.org 0");
  EXPECT_EQ(parsed("10.0.0.1:6105"), "10.0.0.1 6105");
  EXPECT_EQ(parsed("fd00::1"), "fd00::1 0");
  EXPECT_EQ(parsed("[fd00::1]"), "fd00::1 0");
  EXPECT_EQ(parsed("[::1]:80"), "::1 80");
  EXPECT_EQ(parsed("fe80::1%eth0"), "fe80::1%eth0 0");
  for (const char* text :
       {"a b", "n[1-2]", "a,b", "[::1", "[a]", "a:", "a:0", "a:65536", ":80", "tcp://a", ":::"}) {
    EXPECT_THAT(refusal_of([&] { parse_address("MASTER_ADDR", text); }), HasSubstr("MASTER_ADDR")) << text;
  }
}

TEST(Values, MessagesStayShortAndPrintable) {
  const auto message =
      refusal_of([] { parse_integer("RANK", "\x1b[2J\xff" + std::string(100000, '9'), 0, 9); });
  EXPECT_EQ(message, printable(message, 200));
}

}  // namespace
}  // namespace cgx::environments
