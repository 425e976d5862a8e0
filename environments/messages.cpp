#include "environments/messages.h"

#include <limits>

#include "environments/text.h"
#include "environments/variables.h"

namespace cgx::environments {
namespace {

// A change to a message's fields needs a new tag.
constexpr std::string_view kMemberTag = "member1";
constexpr std::string_view kLayoutTag = "layout1";
constexpr std::string_view kRefusalTag = "refusal1";

constexpr std::size_t kMaxText = 4096;
constexpr int kMaxInt = std::numeric_limits<int>::max();

class Writer {
 public:
  explicit Writer(std::string_view tag) : bytes_(tag) {}

  Writer& text(std::string_view value) {
    bytes_ += '\t' + printable(value.substr(0, kMaxText), kMaxText);
    return *this;
  }
  Writer& number(std::int64_t value) { return text(std::to_string(value)); }
  std::string line() const { return bytes_ + '\n'; }

 private:
  std::string bytes_;
};

class Parser {
 public:
  explicit Parser(std::string_view bytes) : rest_(bytes) {}

  bool at_end() const { return rest_.empty(); }

  std::string tag() {
    in_line_ = true;
    return text();
  }

  std::string text() {
    const auto end = rest_.find_first_of("\t\n");
    expect(in_line_ && end != std::string_view::npos);
    std::string field(rest_.substr(0, end));
    expect(field == printable(field, kMaxText));
    in_line_ = rest_[end] == '\t';
    rest_.remove_prefix(end + 1);
    return field;
  }

  int number(int low, int high) {
    const auto value = to_integer(text());
    expect(value >= low && value <= high);
    return static_cast<int>(value.value_or(low));
  }

  void end_line() const { expect(!in_line_); }

  static void expect(bool condition) {
    if (condition) return;
    throw Refusal(
        "The roll call's store holds bytes that this version of lightning-cgx did not write. Install the "
        "same version on every host, and give this job its own MASTER_PORT.");
  }

 private:
  std::string_view rest_;
  bool in_line_ = false;
};

Member parse_member(Parser& parser) {
  Parser::expect(parser.tag() == kMemberTag);
  Member member;
  member.format_version = parser.number(0, kMaxInt);
  member.rank = parser.number(kNone, kMaxWorldSize - 1);
  member.world_size = parser.number(1, kMaxWorldSize);
  member.local_rank = parser.number(kNone, kMaxWorldSize - 1);
  member.local_rank_is_fixed = parser.number(0, member.local_rank == kNone ? 0 : 1) == 1;
  member.pid = parser.number(0, kMaxInt);
  for (auto* field : {&member.token, &member.host, &member.machine, &member.address, &member.problem}) {
    *field = parser.text();
  }
  for (int left = parser.number(0, kMaxGpus); left > 0; --left) {
    const int index = parser.number(0, kMaxGpus - 1);
    member.gpus.push_back({index, parser.text()});
  }
  parser.end_line();
  return member;
}

}  // namespace

std::string encode(const Member& member) {
  Writer writer(kMemberTag);
  writer.number(member.format_version).number(member.rank).number(member.world_size);
  writer.number(member.local_rank).number(member.local_rank_is_fixed ? 1 : 0).number(member.pid);
  writer.text(member.token).text(member.host).text(member.machine).text(member.address).text(member.problem);
  writer.number(std::ssize(member.gpus));
  for (const Gpu& gpu : member.gpus) writer.number(gpu.index).text(gpu.name);
  return writer.line();
}

std::vector<Member> decode_members(std::string_view bytes) {
  std::vector<Member> members;
  for (Parser parser(bytes); !parser.at_end();) members.push_back(parse_member(parser));
  return members;
}

std::string encode(const Layout& layout) {
  Writer writer(kLayoutTag);
  writer.text(layout.outside_address).number(std::ssize(layout.hosts));
  for (const auto& host : layout.hosts) writer.text(host);
  writer.number(std::ssize(layout.seats));
  for (const Seat& seat : layout.seats) writer.number(seat.node).number(seat.local_rank).number(seat.device);
  return writer.line();
}

std::string encode_refusal(std::string_view message) {
  return Writer(kRefusalTag).text(message).line();
}

Layout decode_verdict(std::string_view bytes) {
  Parser parser(bytes);
  const auto tag = parser.tag();
  if (tag == kRefusalTag) throw Refusal(parser.text());
  Parser::expect(tag == kLayoutTag);

  Layout layout;
  layout.outside_address = parser.text();
  for (int left = parser.number(1, kMaxWorldSize); left > 0; --left) layout.hosts.push_back(parser.text());
  int nodes_seen = 0;
  for (int left = parser.number(1, kMaxWorldSize); left > 0; --left) {
    Seat seat;
    seat.node = parser.number(0, nodes_seen);
    seat.local_rank = parser.number(0, kMaxWorldSize - 1);
    seat.device = parser.number(kNone, kMaxGpus - 1);
    if (seat.node == nodes_seen) ++nodes_seen;
    layout.seats.push_back(seat);
  }
  parser.end_line();
  Parser::expect(parser.at_end() && nodes_seen == std::ssize(layout.hosts));
  return layout;
}

}  // namespace cgx::environments
