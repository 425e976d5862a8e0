#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "ops/control/agreement.h"

namespace cgx::control {

// Lets ranks tell each other small things without a place in the queue of collectives, and so without a wait
// for a GPU. What a rank posts between two of its calls belongs to one turn, and every rank gets all of it.
//
// A ballot is the last thing in a turn, and every rank casts one. A note is matched by its key, so ranks may
// post notes in any order, and some may post what others do not. Its reader needs to know when to stop
// waiting for a rank that has no such note. That is when the rank has made its next call, has posted for a
// later stage of the program, or is waiting too. A reader says that it waits by posting a blank.
//
// A rank passes notes on along a branch of the tree once all the ranks behind it have got further. So if all
// post alike, each post costs one message on each branch. Methods that take a peer's message throw
// MalformedRecord.
class Bulletin {
 public:
  using Replies = std::vector<std::optional<Blob>>;  // by rank

  struct Turn {
    struct Author {
      std::uint64_t notes = 0;
      std::int64_t stage = 0;
    };

    std::map<std::uint64_t, Replies> by_key;
    std::vector<Author> authors;
    std::map<std::uint64_t, std::uint64_t> own_posts;  // how often this rank has used each name
  };

  // Keeps its turn for as long as it lives.
  struct Ticket {
    std::shared_ptr<Turn> turn;
    Position position;
    std::int64_t stage = 0;
    std::uint64_t key = 0;

    bool is_ballot() const { return key == 0; }
  };

  Bulletin(const Membership& membership, const Tree& tree, Agreement::Send send);

  // The call that the ballot belongs to must follow.
  Ticket cast(Blob contents);
  void note_call();

  // A note without contents holds up this rank's later notes, but not its ballots, until it is filled.
  Ticket post(std::string_view name, std::int64_t stage, std::optional<Blob> contents);
  void fill(const Ticket& ticket, Blob contents);

  void record(int peer, const Notes& message);

  // Tells each branch what it has yet to hear. A call does so itself only in a turn that has seen a post.
  void flush();

  // Nothing, while a rank may still add its own.
  std::optional<Replies> peek(const Ticket& ticket) const;
  // The same for a reader that will wait, and ask again whenever a message has come.
  std::optional<Replies> ask(const Ticket& ticket);

 private:
  struct Branch {
    Progress heard;
    std::optional<Progress> told;  // even no progress is told once, so that the peer begins to tell its own
    std::vector<Note> unsent;
  };

  Ticket add(std::uint64_t key, std::int64_t stage, std::optional<Blob> contents);
  void release();
  void take(int source, const Note& note);
  Progress progress_for(std::optional<int> peer) const;
  const std::shared_ptr<Turn>& turn_at(std::uint64_t calls);

  const Membership& membership_;
  const Tree& tree_;
  const Agreement::Send send_;

  Position position_;
  std::int64_t stage_ = 0;
  std::deque<std::pair<Note, bool>> held_;  // with whether each is filled
  std::map<int, Branch> branches_;
  std::map<std::uint64_t, std::shared_ptr<Turn>> turns_;  // that some rank may still add to
  bool is_in_use_ = false;
};

}  // namespace cgx::control
