// All groups share one communicator, since making another blocks, cannot be aborted, and can deadlock when
// threads make several at once. Tags keep the groups apart instead: each process sets aside a range of tags
// for what it receives in a group, and greets the other members with the first of them.
#include "ops/transport/mpi/group.h"

#include <atomic>
#include <map>
#include <utility>

#include "ops/transport/mpi/transfers.h"

namespace cgx::transport::mpi {
namespace {

struct Member {
  int rank;  // in the world
  int first_tag;
};

// The tags of this process and the greetings that it has received. An Access guards it.
class Registry {
 public:
  static Registry& of(const Access& /*held*/) {
    static auto* const instance = new Registry;
    return *instance;
  }

  // Tags are never used again, so a late message of an ended group reaches no other.
  int reserve_tags(const Access& access) {
    if (next_tag_ > access.largest_tag() - Transport::kChannels) {
      throw std::runtime_error("MPI has no tags left after " +
                               std::to_string(next_tag_ / Transport::kChannels) +
                               " groups. Reuse process groups instead of making new ones.");
    }
    return std::exchange(next_tag_, next_tag_ + Transport::kChannels);
  }

  static std::string greeting(const std::string& group, int first_tag) {
    return std::to_string(first_tag) + ' ' + group;
  }

  // Greetings for other groups are kept for the threads that connect those.
  std::optional<int> first_tag_of(const Access& access, int rank, const std::string& group) {
    while (const auto text = try_receive_text(access, rank, kGreetingTag)) {
      greetings_.emplace(std::pair(rank, text->substr(text->find(' ') + 1)), std::stoi(*text));
    }
    const auto [oldest, end] = greetings_.equal_range({rank, group});
    if (oldest == end) return std::nullopt;
    return greetings_.extract(oldest).mapped();
  }

 private:
  int next_tag_ = Transport::kChannels;
  std::multimap<std::pair<int, std::string>, int> greetings_;
};

std::string identity_of(const MpiGroup& group) {
  std::string members;
  for (const int member : group.members) members += std::to_string(member) + ',';
  return std::to_string(std::hash<std::string>()(members)) + ' ' + group.name;
}

std::vector<Member> greet(const MpiGroup& group, int first_tag, const Patience& patience) {
  const std::string identity = identity_of(group);
  std::vector<int> others = group.members;
  std::erase(others, group.rank);
  send_text(others, kGreetingTag, Registry::greeting(identity, first_tag), patience);

  std::vector<Member> members;
  for (const int rank : group.members) {
    std::optional<int> tag = first_tag;
    const auto has_greeted = [&] {
      const Access access;
      tag = Registry::of(access).first_tag_of(access, rank, identity);
      return tag.has_value();
    };
    if (rank != group.rank) {
      patience.wait(has_greeted, [&] {
        return "rank " + std::to_string(rank) + " to join group '" + group.name + "' over MPI";
      });
    }
    members.push_back({rank, *tag});
  }
  return members;
}

class MpiChannel final : public Channel {
 public:
  MpiChannel(const std::vector<Member>& members, int first_tag, int number, const Patience& patience)
      : members_(members), first_tag_(first_tag), number_(number), patience_(patience) {}

  void expect(std::span<const Message> incoming) override {
    expected_.assign(incoming.begin(), incoming.end());
    const Access access;
    for (const Message& message : incoming) {
      incoming_.receive(access, members_.at(message.peer).rank, first_tag_ + number_,
                        {message.data, message.size});
    }
  }

  void send(std::span<const Message> outgoing) override {
    const Access access;
    for (const Message& message : outgoing) {
      const Member& peer = members_.at(message.peer);
      outgoing_.send(access, peer.rank, peer.first_tag + number_, {message.data, message.size});
    }
  }

  std::span<const Message> receive() override {
    incoming_.finish(patience_);
    return expected_;
  }

  void release() override {}

  void flush() override { outgoing_.finish(patience_); }

 private:
  const std::vector<Member>& members_;
  const int first_tag_;
  const int number_;
  const Patience& patience_;
  std::vector<Message> expected_;
  Transfers incoming_;
  Transfers outgoing_;
};

class MpiTransport final : public Transport {
 public:
  MpiTransport(std::vector<Member> members, int first_tag, std::chrono::milliseconds timeout)
      : members_(std::move(members)), first_tag_(first_tag), patience_{timeout, [this] {
                                                                         return aborted_.load();
                                                                       }} {}

  std::unique_ptr<Channel> open(int number) override {
    if (number < 0 || number >= kChannels) throw std::out_of_range("no channel " + std::to_string(number));
    return std::make_unique<MpiChannel>(members_, first_tag_, number, patience_);
  }

  void abort() noexcept override { aborted_ = true; }

 private:
  const std::vector<Member> members_;
  const int first_tag_;
  std::atomic<bool> aborted_ = false;
  const Patience patience_;
};

void check_members(const MpiGroup& group) {
  const auto in_world = [&](int rank) { return rank >= 0 && rank < group.world_size; };
  if (!std::all_of(group.members.begin(), group.members.end(), in_world) ||
      std::count(group.members.begin(), group.members.end(), group.rank) != 1) {
    throw std::runtime_error("the members of group '" + group.name + "' must be ranks below " +
                             std::to_string(group.world_size) + " and include rank " +
                             std::to_string(group.rank));
  }
}

int reserve_tags() {
  const Access access;
  return Registry::of(access).reserve_tags(access);
}

}  // namespace

std::unique_ptr<Transport> connect(const MpiGroup& group) {
  check_members(group);
  const Patience patience{group.timeout, group.cancelled};
  start(group.rank, group.world_size, patience);
  const int first_tag = reserve_tags();
  return std::make_unique<MpiTransport>(greet(group, first_tag, patience), first_tag, group.timeout);
}

}  // namespace cgx::transport::mpi
