#pragma once

#include <cstdint>
#include <set>
#include <vector>

namespace cgx::strategy {

// Which parameters of a sharded model one rank has used in a step. Modules and parameters go by their
// numbers, in rising order.
//
// FSDP joins a module's gradients by their order, so a rank must give one for each parameter: a zero where it
// has not used it. A parameter that no rank has used must still end without a gradient, as in one process, or
// the optimizer would decay it.
class Usage {
 public:
  using Parameters = std::vector<std::int64_t>;

  void see_forward(std::int64_t module) { run_.insert(module); }
  bool has_run(std::int64_t module) const { return run_.contains(module); }

  // Before a module's gradients are reduced. Of its `trained` parameters, the pass has `reached` some, and
  // the `bare` ones have no gradient from an earlier pass. Returns those that need a zero.
  Parameters fill(std::int64_t module, const Parameters& trained, const Parameters& reached,
                  const Parameters& bare);

  // Around the pass of a batch that does not count. Earlier passes, which were not reduced, have `reached`
  // some.
  void begin_void(const Parameters& reached);
  void end_void() { is_void_ = false; }

  // After a pass that has reduced its gradients, within a replica at least.
  void end_pass() { run_.clear(); }

  // After one that has averaged them over the replicas, every rank tells the others what it has used. Only
  // one that has doubts must wait for their word. `end_step` returns the parameters that lose their zero.
  Parameters used() const { return {used_.begin(), used_.end()}; }
  bool has_doubts() const;
  Parameters end_step(const Parameters& used_by_others);

 private:
  std::set<std::int64_t> run_;
  std::set<std::int64_t> used_;
  std::set<std::int64_t> zeroed_;  // and bare before that
  bool is_void_ = false;
};

}  // namespace cgx::strategy
