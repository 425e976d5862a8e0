#include "strategy/step/board.h"

#include <ATen/ATen.h>

#include <span>

#include "base/hash.h"
#include "ops/group/description.h"

namespace cgx::strategy {
namespace {

struct BoardRow {
  double time;
  double key;
  Board::Entry entry;
};

constexpr double kBlank = 0;

// A double holds 53 bits, and no key may come out as kBlank.
double number_for(std::string_view key) {
  return static_cast<double>(hash_of(key) >> 12) + 1;
}

std::span<BoardRow> rows_in(const at::Tensor& table) {
  return {static_cast<BoardRow*>(table.mutable_data_ptr()), static_cast<std::size_t>(table.size(0))};
}

}  // namespace

Board::Board(std::shared_ptr<group::Group> group)
    : group_(std::move(group)), passed_(group_->membership().size(), -1) {}

void Board::post(Time time, std::string_view key, const Entry& entry, const std::string& purpose) {
  send(time, number_for(key), entry, purpose);
}

const Board::Entries& Board::read(Time time, std::string_view key, const std::string& purpose) {
  Entries& entries = entries_.try_emplace({time, number_for(key)}, passed_.size()).first->second;
  receive();
  for (std::size_t rank = 0; rank < entries.size(); ++rank) {
    while (!entries[rank] && passed_[rank] < time) {
      send(time, kBlank, {}, purpose);
      receive();
    }
  }
  return entries;
}

void Board::forget_before(Time time) {
  entries_.erase(entries_.begin(), entries_.lower_bound({time, kBlank}));
}

void Board::send(Time time, double key, const Entry& entry, const std::string& purpose) {
  const group::Purpose label(purpose, "board");
  const at::Tensor table = at::zeros({std::ssize(passed_), sizeof(BoardRow) / sizeof(double)}, at::kDouble);
  rows_in(table)[group_->membership().rank] = {static_cast<double>(time), key, entry};
  in_flight_.emplace_back(table, group_->all_reduce_exactly({table}, {}));
}

void Board::receive() {
  for (; !in_flight_.empty(); in_flight_.pop_front()) {
    const auto& [table, work] = in_flight_.front();
    work->wait();
    for (std::size_t rank = 0; const BoardRow& row : rows_in(table)) {
      const auto time = static_cast<Time>(row.time);
      passed_[rank] = row.key == kBlank ? time : time - 1;
      if (row.key != kBlank)
        entries_.try_emplace({time, row.key}, passed_.size()).first->second[rank] = row.entry;
      ++rank;
    }
  }
}

}  // namespace cgx::strategy
