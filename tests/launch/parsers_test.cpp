#include <gmock/gmock.h>

#include <iomanip>
#include <random>

#include "base/record.h"
#include "base/variables.h"
#include "environments/host_list.h"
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
            return concat(std::setfill('0'), std::setw(width), n);
          };
          const int low = below(110);
          const int high = low + below(3);
          list += concat(range == 0 ? "[" : ",", padded(low), high > low ? concat("-", padded(high)) : "");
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
    const Variables variables({{"RANK", concat(blanks(), value, blanks())}, {"EMPTY", blanks()}});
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
    return concat(address.host, " ", address.port.value_or(0));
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

struct Sample {
  bool flag = false;
  std::uint64_t large = 0;
  std::vector<std::variant<int, std::string>> items{};

  auto fields() { return std::tie(flag, large, items); }
};

TEST(Records, ArriveWholeHoweverTheStreamIsCut) {
  const Sample sample{true, UINT64_MAX, {-1, "two words\n", "", 7}};
  const std::string stream = to_record(sample) + to_record(Sample{});
  for (std::size_t size = 0; size <= stream.size(); ++size) {
    std::string_view bytes(stream.data(), size);
    std::optional<Sample> first = take_record<Sample>(bytes);
    ASSERT_EQ(first.has_value(), size >= to_record(sample).size());
    if (first) {
      EXPECT_TRUE(first->flag && first->large == sample.large && first->items == sample.items);
      EXPECT_EQ(take_record<Sample>(bytes).has_value(), size == stream.size());
    }
  }
}

TEST(Records, RefuseWhatDoesNotFitTheirType) {
  const auto read = [](const std::string& fields, int version = kProtocolVersion) {
    const std::string body = concat(version, " ", fields);
    return from_record<Sample>(concat(body.size(), " ", body));
  };
  EXPECT_EQ(std::get<std::string>(read("1 5 1 1 2 \x1b\xff").items.at(0)), "??");
  EXPECT_THROW(read("1 5 0 ", kProtocolVersion + 1), MalformedRecord);
  for (const char* fields : {"2 5 0 ", "1 x 0 ", "1 5 0", "1 5 0 0 ", "1 5 -1 ", "1 5 1 2 0 ",
                             "1 5 1 1 9 short", "1 5 1 0 4294967296 "}) {
    EXPECT_THROW(read(fields), MalformedRecord) << fields;
  }
}

}  // namespace
}  // namespace cgx::environments
