#include "ops/control/agreement.h"

#include <algorithm>
#include <utility>

#include "base/hash.h"
#include "base/text.h"
#include "ops/control/call_order.h"

namespace cgx::control {
namespace {

constexpr std::size_t kMostFormsShown = 6;

// Adds the form's ranks to the one of `forms` that has the same key, or else adds the form.
template <typename Key>
void add_form(std::vector<CallForm>& forms, const CallForm& form, Key key) {
  const auto same = std::ranges::find(forms, key(form), key);
  if (same == forms.end()) return forms.push_back(form);
  // Texts can differ where signatures do not. The one that is shown is the lowest rank's.
  if (form.ranks.lowest[0] < same->ranks.lowest[0]) same->text = form.text;
  same->ranks.add(form.ranks);
}

// If the calls differ, the sum of their values means nothing, and is never used.
void add_tally(Tally& sum, Tally other, Call::Fold fold) {
  if (sum.values.empty()) {
    sum.values = std::move(other.values);
  } else if (fold != nullptr && sum.values.size() == other.values.size()) {
    fold(sum.values, other.values);
  }
  for (const CallForm& form : other.forms) {
    add_form(sum.forms, form,
             [](const CallForm& each) { return std::tie(each.signature, each.fingerprint, each.turn); });
  }
  sum.imbalance += other.imbalance;
}

// The first form that has a value for the field, and the first with another, if there is one.
template <typename Field>
std::optional<std::pair<CallForm, CallForm>> find_unlike(const std::vector<CallForm>& forms,
                                                         Field CallForm::*field,
                                                         const std::optional<Field>& no_value = {}) {
  const CallForm* first = nullptr;
  for (const CallForm& form : forms) {
    if (form.*field == no_value) continue;
    if (first == nullptr) first = &form;
    if (form.*field != first->*field) return std::pair(*first, form);
  }
  return std::nullopt;
}

// The sender adds this to the imbalance, and the receiver takes it off. Squaring keeps two errors from
// cancelling.
std::uint64_t weight_of(int sender, int receiver, std::int64_t count) {
  const std::uint64_t hash =
      hash_of(std::to_string(count) + ' ' + std::to_string(sender) + ' ' + std::to_string(receiver));
  return (hash ^ (hash >> 32)) * (hash | 1);
}

}  // namespace

Agreement::Agreement(const Membership& membership, const Tree& tree, Send send)
    : membership_(membership), tree_(tree), send_(std::move(send)), upper_(tree.branches()) {
  for (const int child : tree.children()) std::erase(upper_, child);
}

std::uint64_t Agreement::calls_from(int peer) const {
  const auto entry = calls_from_.find(peer);
  return entry == calls_from_.end() ? 0 : entry->second;
}

std::optional<Cause> Agreement::record_own(Call call, std::uint64_t turn) {
  own_.push_back({std::move(call), turn});
  return advance();
}

std::optional<Cause> Agreement::contribute(std::uint64_t call, Blob values) {
  own_.at(call - agreed_ - 1).call.values = std::move(values);
  return advance();
}

std::optional<Cause> Agreement::record(int peer, Tally tally) {
  record::require(tree_.is_branch(peer) && peer != tree_.parent() && tally.is_valid());
  for (const CallForm& form : tally.forms) membership_.require(form.ranks);
  ++calls_from_[peer];
  tallies_[peer].push_back(std::move(tally));
  return advance();
}

void Agreement::record(int peer, Agreed agreed) {
  record::require(peer == tree_.parent() && passed_ > 0);
  ++calls_from_[peer];
  conclude(std::move(agreed.values));
}

Blob Agreement::take_result(std::uint64_t call) {
  return std::move(results_.extract(call).mapped());
}

bool Agreement::all_have_tallies(const std::vector<int>& ranks) {
  return std::ranges::none_of(ranks, [this](int rank) { return tallies_[rank].empty(); });
}

Tally Agreement::take_tally(int rank) {
  Tally tally = std::move(tallies_[rank].front());
  tallies_[rank].pop_front();
  return tally;
}

Tally Agreement::tally_of(OwnCall& own) const {
  Call& call = own.call;
  const int rank = membership_.rank;
  Tally tally{{{call.signature, call.fingerprint, own.turn, call.text, RankList::of(rank)}}};
  if (call.values) tally.values = std::move(*call.values);
  for (int peer = 0; peer < std::ssize(call.sent); ++peer) {
    if (peer == rank) continue;
    tally.imbalance += weight_of(rank, peer, call.sent[peer]) - weight_of(peer, rank, call.expected[peer]);
  }
  return tally;
}

std::optional<Cause> Agreement::advance() {
  while (passed_ < own_.size() && all_have_tallies(tree_.children())) {
    OwnCall& own = own_[passed_];
    if (own.call.fold != nullptr && !own.call.values) break;
    ControlMessage sum = tally_of(own);
    for (const int child : tree_.children())
      add_tally(std::get<Tally>(sum), take_tally(child), own.call.fold);
    ++passed_;
    send_(upper_, sum);
    if (!tree_.parent()) tallies_[membership_.rank].push_back(std::get<Tally>(std::move(sum)));
  }

  const std::vector<int>& roots = tree_.roots();
  while (!tree_.parent() && !unbalanced_ && all_have_tallies(roots)) {
    Tally whole = take_tally(roots[0]);
    for (const int root : std::span(roots).subspan(1)) add_tally(whole, take_tally(root), own_[0].call.fold);
    if (auto mismatch = compare(whole.forms)) return find_failure(whole.forms).value_or(*mismatch);
    whole.imbalance == 0 ? conclude(std::move(whole.values)) : show_splits(agreed_ + 1);
  }
  return std::nullopt;
}

void Agreement::conclude(Blob values) {
  ControlMessage agreed = Agreed{std::move(values)};
  send_(tree_.children(), agreed);
  ++agreed_;
  if (own_[0].call.fold != nullptr) results_[agreed_] = std::move(std::get<Agreed>(agreed).values);
  own_.pop_front();
  --passed_;
}

std::optional<Cause> Agreement::find_failure(const std::vector<CallForm>& forms) const {
  const auto failure = std::ranges::find(forms, kFailureSignature, &CallForm::signature);
  if (failure == forms.end()) return std::nullopt;
  return Cause{FaultKind::kFailed, membership_.describe(failure->ranks.lowest[0]) + " " + failure->text};
}

std::optional<Cause> Agreement::compare(const std::vector<CallForm>& forms) const {
  const auto first_of = [this](const CallForm& form) { return membership_.describe(form.ranks.lowest[0]); };
  if (find_unlike(forms, &CallForm::signature)) return Cause{FaultKind::kMismatch, show_calls(forms)};
  const std::string& text = forms[0].text;
  if (const auto unlike = find_unlike(forms, &CallForm::fingerprint)) {
    return Cause{
        FaultKind::kMismatch,
        first_of(unlike->first) + " and " + first_of(unlike->second) + " both called " + text +
            ", but with different parameters, different bits for some of them, or at different steps"};
  }
  if (auto unlike = find_unlike<std::uint64_t>(forms, &CallForm::turn, CallOrder::kUnordered)) {
    auto& [earlier, later] = *unlike;
    if (earlier.turn > later.turn) std::swap(earlier, later);
    return Cause{
        FaultKind::kMisordered,
        "the ranks use groups of the same members in different orders: " + first_of(earlier) + " called " +
            text + " in " + membership_.describe_group() + " where " + first_of(later) +
            " called it in another. Every rank must create such groups, and call on them, in the same order"};
  }
  return std::nullopt;
}

std::string Agreement::show_calls(const std::vector<CallForm>& forms) const {
  std::vector<CallForm> shown;
  for (const CallForm& form : forms)
    add_form(shown, form, [](const CallForm& each) { return each.signature; });
  std::string message = concat("the ranks made different calls (call ", agreed_ + 1, " of the group):");
  for (const CallForm& form : std::span(shown).first(std::min(shown.size(), kMostFormsShown))) {
    message += "\n  " + membership_.describe(form.ranks) + ": " + form.text;
  }
  return message;
}

// The imbalance does not say who is wrong. So every rank shows the others what it sends.
void Agreement::show_splits(std::uint64_t call) {
  if (std::exchange(unbalanced_, true)) return;
  send_(tree_.branches(), Splits{call, membership_.rank, own_[call - agreed_ - 1].call.sent});
}

std::optional<Cause> Agreement::record(const Splits& splits) {
  membership_.require(splits.rank);
  record::require(splits.call > agreed_ && splits.call - agreed_ <= own_.size());
  const Call& call = own_[splits.call - agreed_ - 1].call;
  record::require(std::ssize(splits.sent) == membership_.size() && !call.expected.empty());
  show_splits(splits.call);
  const std::int64_t sent = splits.sent[membership_.rank];
  if (sent == call.expected[splits.rank]) return std::nullopt;
  return Cause{
      FaultKind::kMismatch,
      concat("in ", call.text, ", ", membership_.describe(splits.rank), " sends ", sent, " values to ",
             membership_.describe(membership_.rank), ", which expects ", call.expected[splits.rank])};
}

}  // namespace cgx::control
