#include "ops/control/bulletin.h"

#include <algorithm>

#include "base/hash.h"

namespace cgx::control {
namespace {

// The key of a blank is its number in the turn, which lies between these.
constexpr std::uint64_t kBallot = 0;
constexpr std::uint64_t kNamed = std::uint64_t{1} << 62;

}  // namespace

Bulletin::Bulletin(const Membership& membership, const Tree& tree, Agreement::Send send)
    : membership_(membership), tree_(tree), send_(std::move(send)) {
  for (const int peer : tree.branches()) branches_[peer] = {};
}

Bulletin::Ticket Bulletin::cast(Blob contents) {
  take(membership_.rank, {membership_.rank, position_, 0, kBallot, std::move(contents)});
  return {turn_at(position_.calls), position_, 0, kBallot};
}

void Bulletin::note_call() {
  const bool has_posts = turns_.contains(position_.calls);
  position_ = {position_.calls + 1, 0};
  stage_ = 0;
  if (has_posts) flush();
}

Bulletin::Ticket Bulletin::post(std::string_view name, std::int64_t stage, std::optional<Blob> contents) {
  const std::uint64_t key = hash_of(name, hash_of(std::to_string(stage)));
  const std::uint64_t repeats = turn_at(position_.calls)->own_posts[key]++;
  return add(hash_of(std::to_string(repeats), key) | kNamed, stage, std::move(contents));
}

Bulletin::Ticket Bulletin::add(std::uint64_t key, std::int64_t stage, std::optional<Blob> contents) {
  ++position_.notes;
  stage_ = std::max(stage_, stage);
  const bool is_filled = contents.has_value();
  held_.emplace_back(Note{membership_.rank, position_, stage, key, std::move(contents).value_or(Blob())},
                     is_filled);
  Ticket ticket{turn_at(position_.calls), position_, stage, key};
  release();
  return ticket;
}

void Bulletin::fill(const Ticket& ticket, Blob contents) {
  auto& [note, is_filled] =
      *std::ranges::find(held_, ticket.position, [](const auto& each) { return each.first.position; });
  note.contents = std::move(contents);
  is_filled = true;
  release();
}

void Bulletin::release() {
  for (; !held_.empty() && held_.front().second; held_.pop_front())
    take(membership_.rank, held_.front().first);
  flush();
}

void Bulletin::record(int peer, const Notes& message) {
  record::require(tree_.is_branch(peer));
  for (const Note& note : message.notes) {
    membership_.require(note.rank);
    take(peer, note);
  }
  branches_[peer].heard = message.progress;
  is_in_use_ = true;
  flush();
}

void Bulletin::take(int source, const Note& note) {
  Turn& turn = *turn_at(note.position.calls);
  turn.by_key.try_emplace(note.key, membership_.size()).first->second[note.rank] = note.contents;
  if (note.key != kBallot) {
    Turn::Author& author = turn.authors[note.rank];
    // `ask` may post a blank for each of these, so a peer is believed only for the notes that it has sent.
    author = {std::min(note.position.notes, author.notes + 1), std::max(author.stage, note.stage)};
  }
  for (auto& [peer, branch] : branches_) {
    if (source == membership_.rank || tree_.passes(source, peer)) branch.unsent.push_back(note);
  }
}

void Bulletin::flush() {
  if (!is_in_use_) return;
  for (auto& [peer, branch] : branches_) {
    const Progress progress = progress_for(peer);
    if (std::exchange(branch.told, progress) != progress)
      send_({&peer, 1}, Notes{progress, std::exchange(branch.unsent, {})});
  }
  turns_.erase(turns_.begin(), turns_.lower_bound(progress_for(std::nullopt).posted.calls));
}

// Of the ranks that `peer` hears of through this one, or of all ranks.
Progress Bulletin::progress_for(std::optional<int> peer) const {
  Progress least{position_.calls, position_};
  if (!held_.empty()) least.posted = {held_[0].first.position.calls, held_[0].first.position.notes - 1};
  for (const auto& [source, branch] : branches_) {
    if (peer && !tree_.passes(source, *peer)) continue;
    least = {std::min(least.calls, branch.heard.calls), std::min(least.posted, branch.heard.posted)};
  }
  return least;
}

std::optional<Bulletin::Replies> Bulletin::peek(const Ticket& ticket) const {
  const Turn& turn = *ticket.turn;
  const auto found = turn.by_key.find(ticket.key);
  if (found == turn.by_key.end()) return std::nullopt;
  const Replies& replies = found->second;
  const auto [calls, posted] = progress_for(std::nullopt);
  if (ticket.is_ballot()) return calls > ticket.position.calls ? std::optional(replies) : std::nullopt;
  if (posted < ticket.position) return std::nullopt;
  if (posted.calls > ticket.position.calls) return replies;

  const auto blanks = turn.by_key.find(posted.notes);
  const auto waits = [&](int rank) { return blanks != turn.by_key.end() && blanks->second[rank]; };
  for (int rank = 0; rank < membership_.size(); ++rank) {
    const Turn::Author& author = turn.authors[rank];
    const bool has_gone_on = author.notes < posted.notes || author.stage > ticket.stage;
    const bool waits_too = waits(membership_.rank) && waits(rank) && author.stage == ticket.stage;
    if (!replies[rank] && !has_gone_on && !waits_too) return std::nullopt;
  }
  return replies;
}

std::optional<Bulletin::Replies> Bulletin::ask(const Ticket& ticket) {
  std::optional<Replies> replies = peek(ticket);
  while (!replies && ticket.position.calls == position_.calls &&
         progress_for(std::nullopt).posted == position_) {
    add(position_.notes + 1, stage_, Blob());
    replies = peek(ticket);
  }
  return replies;
}

const std::shared_ptr<Bulletin::Turn>& Bulletin::turn_at(std::uint64_t calls) {
  is_in_use_ = true;
  std::shared_ptr<Turn>& turn = turns_[calls];
  if (!turn) {
    turn = std::make_shared<Turn>();
    turn->authors.resize(membership_.size());
  }
  return turn;
}

}  // namespace cgx::control
