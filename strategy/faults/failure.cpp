#include "strategy/faults/failure.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <set>

#include "base/record.h"
#include "base/thread.h"
#include "ops/c10d/torch_store.h"
#include "ops/c10d/versions.h"
#include "ops/group/description.h"

namespace cgx::strategy {
namespace {

constexpr std::size_t kMostSites = 6;
constexpr std::chrono::seconds kWaitForSites(3);

// Where a rank was when it learnt of a mismatch. Any part may be empty.
struct Site {
  std::string hook;     // as in "Model.on_train_epoch_end"
  std::string line;     // the program's innermost, as in "train.py:31"
  std::string callee;   // the function of Lightning or torch that this line called
  std::string monitor;  // the metric that the hook's callback follows
  std::string progress;
  bool has_left_out_step = false;  // the strategy has given it a stand-in without calling training_step

  auto fields() { return std::tie(hook, line, callee, monitor, progress, has_left_out_step); }

  std::string describe() const {
    return (hook.empty() ? "between hooks" : "in " + hook) + (progress.empty() ? "" : " (" + progress + ")") +
           (line.empty() ? "" : ", calling " + callee + " at " + line);
  }
};

using Sites = std::map<int, Site>;  // by rank

// The group is broken, so this goes through the store. A rank that is slow to notice is left out.
Sites exchange_sites(Store& store, int rank, int size, const Site& own) {
  std::vector<std::string> keys(size);
  for (int each = 0; each < size; ++each) keys[each] = concat("cgx/site/", each);
  store.set(keys[rank], to_record(own));
  const std::vector<std::string> all = store.get_all(keys, kWaitForSites);
  Sites sites;
  for (int each = 0; each < size; ++each) {
    const std::optional<std::string> bytes = all.empty() ? store.get(keys[each]) : all[each];
    if (bytes) sites[each] = from_record<Site>(*bytes);
  }
  // The store may end with rank 0.
  store.add("cgx/sites read", 1);
  const auto all_have_read = [&] { return store.add("cgx/sites read", 0) >= std::ssize(sites); };
  if (rank == 0) poll_until(Deadline(std::chrono::seconds(1)), all_have_read);
  return sites;
}

std::string likely_cause(const Sites& sites, const control::Membership& membership) {
  // The ranks of which something holds, unless it holds of all or of none.
  const auto only = [&](const auto& holds) {
    std::vector<int> ranks;
    for (const auto& [rank, site] : sites) {
      if (holds(site)) ranks.push_back(rank);
    }
    return ranks.empty() || std::ssize(ranks) == membership.size() ? ""
                                                                   : "only " + membership.describe(ranks);
  };
  if (const std::string who = only([](const Site& each) { return each.has_left_out_step; }); !who.empty()) {
    return concat(who,
                  " had no batch left. CgxStrategy did not call training_step there, since it had made no "
                  "collective in that rank's earlier steps. Make that collective in the first step too");
  }
  for (const auto& [rank, site] : sites) {
    const std::string& monitor = site.monitor;
    const std::string who = only([&](const Site& each) { return each.monitor == monitor; });
    if (monitor.empty() || who.empty()) continue;
    return concat(who, " acted on the metric '", monitor, "'. Log it on every rank, with sync_dist=True");
  }
  bool has_line = false;
  for (const auto& [rank, site] : sites) {
    const std::string& line = site.line;
    if (line.empty() || site.callee.starts_with("log") || site.callee.ends_with("backward")) continue;
    has_line = true;
    if (const std::string who = only([&](const Site& each) { return each.line == line; }); !who.empty()) {
      return concat(who, " called ", site.callee, " at ", line,
                    ". Every rank must make that call, so keep it out of any branch that depends on the rank "
                    "or its data");
    }
  }
  if (!has_line) return "the ranks have different models, callbacks or settings";
  const bool gathers = sites.begin()->second.callee.starts_with("all_gather");
  return concat(
      "the ranks made that call with arguments that differ, as shown above",
      gathers ? ". To gather tensors that have different numbers of rows, use strategy.gather(tensor)" : "");
}

}  // namespace

std::string explain_mismatch(const adapter::ProcessGroupPtr& process_group, std::vector<std::string> place,
                             bool has_left_out_step) {
  const control::Membership membership = adapter::group_of(*process_group)->membership();
  const Site own{place.at(0), place.at(1), place.at(2), place.at(3), place.at(4), has_left_out_step};
  Sites sites = {{membership.rank, own}};
  const auto exchanged = std::make_shared<Sites>();
  AbandonableThread thread;
  thread.start([=, store = versions::store_of(*process_group)] {
    TorchStore adapter(store);
    *exchanged = exchange_sites(adapter, membership.rank, membership.size(), own);
  });
  std::string text = "\nIn Lightning's terms:";
  try {
    if (thread.wait(3 * kWaitForSites)) sites = *exchanged;
  } catch (const std::runtime_error& error) {  // must not hide the mismatch
    text = "\nThe other ranks could not be asked where they were (" + message_of(error) + ")." + text;
  }

  std::map<std::string, std::vector<int>> ranks_at;
  for (int rank = 0; rank < membership.size(); ++rank) {
    ranks_at[sites.contains(rank) ? sites[rank].describe() : "busy, and did not say where"].push_back(rank);
  }
  std::set<std::string> lines;
  for (const auto& [where, ranks] : ranks_at)
    lines.insert("\n  " + membership.describe(ranks) + ": " + where);
  return text + join({lines.begin(), lines.end()}, "", kMostSites) +
         "\nThe likely cause: " + likely_cause(sites, membership);
}

void fail_at_exit() {
  on_exit(
      [](int status, void*) {
        if (status != 0) return;
        (void)std::fflush(nullptr);
        _exit(1);
      },
      nullptr);
}

}  // namespace cgx::strategy
