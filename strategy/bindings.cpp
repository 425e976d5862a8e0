// All that Python sees of this directory.

#include <ATen/ATen.h>
#include <torch/library.h>

#include "ops/c10d/bindings.h"
#include "ops/group/description.h"
#include "ops/group/registry.h"
#include "ops/group/work.h"
#include "strategy/data/progress.h"
#include "strategy/data/shares.h"
#include "strategy/faults/failure.h"
#include "strategy/faults/rescue.h"
#include "strategy/options.h"
#include "strategy/quorum/quorum.h"
#include "strategy/replicas/drift.h"
#include "strategy/replicas/mesh.h"
#include "strategy/replicas/outer_optimizer.h"
#include "strategy/step/device_weights.h"
#include "strategy/step/group_team.h"
#include "strategy/step/metrics.h"
#include "strategy/step/step.h"
#include "strategy/step/turns.h"
#include "strategy/strategy.h"
#include "strategy/timing/links.h"

namespace cgx::strategy {
namespace {

using Integer = std::int64_t;
using adapter::ProcessGroupPtr;
using group::with_torch_errors;
using torch::arg;

template <typename T>
using Ref = const c10::intrusive_ptr<T>&;

// Lets Python hold an object that knows nothing of torch.
template <typename T>
struct Held final : torch::CustomClassHolder {
  explicit Held(std::shared_ptr<T> object) : it(std::move(object)) {}
  std::shared_ptr<T> it;
};

template <typename T>
c10::intrusive_ptr<Held<T>> hold(std::shared_ptr<T> object) {
  return c10::make_intrusive<Held<T>>(std::move(object));
}

void bind_team(torch::Library& library) {
  using Metric = Ref<Held<Team::Exchange>>;
  library.class_<Held<Team::Exchange>>("_PostedMetric")
      .def("has_arrived", [](Metric self) { return self->it->has_arrived(); })
      .def("reduce", [](Metric self, const std::string& op) { return reduce_metric(self->it->wait(), op); });

  using Self = Ref<Held<GroupTeam>>;
  library.class_<Held<GroupTeam>>("_Team")
      .def(torch::init([](const ProcessGroupPtr& world, const ProcessGroupPtr& host) {
             return hold(std::make_shared<GroupTeam>(adapter::group_of(*world), adapter::group_of(*host)));
           }),
           "", {arg("world"), arg("host")})
      .def("post_metric",
           [](Self self, const std::string& name, Integer stage, const at::Tensor& value, double weight,
              bool within_host) {
             const Team::Scope scope = within_host ? Team::Scope::kHost : Team::Scope::kWorld;
             return hold(self->it->post_metric(scope, name, stage, value, weight));
           },
           "", {arg("name"), arg("stage"), arg("value"), arg("weight"), arg("within_host")})
      .def("expect_all_to_live",
           [](Self self, bool expects) {
             for (const Team::Scope scope : {Team::Scope::kWorld, Team::Scope::kHost})
               self->it->group(scope).monitor()->expect_all_to_live(expects);
           })
      .def("seconds_to_leave", [](Self self, const std::vector<Integer>& lower_ranks) {
        return seconds_to_leave(lower_ranks, self->it->group(Team::Scope::kWorld).monitor()->lost_ranks());
      });
}

// A place travels as a tensor of bytes for each of its parts.
void bind_places(torch::class_<Held<Step>>& step) {
  using Self = Ref<Held<Step>>;
  using Parts = c10::Dict<std::string, at::Tensor>;
  step.def("offer_place",
           [](Self self, const Parts& given) {
             std::vector<PlacePart> parts;
             for (const auto& part : given) {
               const auto* const first = static_cast<const std::byte*>(part.value().const_data_ptr());
               parts.push_back({part.key(), Blob(first, first + part.value().nbytes())});
             }
             self->it->places().offer(std::move(parts));
           })
      .def("keep_places", [](Self self) { self->it->places().keep(); })
      .def("kept_places", [](Self self) {
        std::vector<Parts> places;
        for (const auto& place : self->it->places().kept()) {
          const Parts& parts = places.emplace_back();
          for (const auto& [name, contents] : place ? *place : Places::Place()) {
            const at::Tensor bytes =
                at::empty({std::ssize(*contents)}, at::device(at::kCPU).dtype(at::kByte));
            std::ranges::copy(*contents, static_cast<std::byte*>(bytes.mutable_data_ptr()));
            parts.insert(name, bytes);
          }
        }
        return places;
      });
}

void bind_step(torch::Library& library) {
  library.class_<DeviceWeights>("_DeviceWeights")
      .def(torch::init())
      .def("add", [](Ref<DeviceWeights> self,
                     const at::Tensor& weight) { with_torch_errors([&] { self->add(weight); }); })
      .def("check", [](Ref<DeviceWeights> self) { with_torch_errors([&] { self->check(true); }); });

  library.class_<Held<Turns>>("_Turns")
      .def(torch::init([] { return hold(std::make_shared<Turns>()); }))
      .def("count",
           [](Ref<Held<Turns>> self, Integer optimizer, const std::vector<Integer>& own) {
             return self->it->count(optimizer, own);
           },
           "", {arg("optimizer"), arg("own")});

  using Self = Ref<Held<Step>>;
  auto step = library.class_<Held<Step>>("_Step");
  bind_places(step);
  step.def(torch::init([](Ref<Held<GroupTeam>> team) { return hold(std::make_shared<Step>(team->it)); }))
      .def("wish", [](Self self, Wishes wishes) { self->it->wish(wishes); })
      .def("poll", [](Self self, const std::string& place,
                      const std::vector<double>& numbers) { return self->it->poll(place, numbers); })
      .def("meet_within_host", [](Self self, const std::string& place) { self->it->meet_within_host(place); })
      .def("start_loader",
           [](Self self, const std::string& place, double length, bool is_predictable) {
             const Step::Loaders all = self->it->start_loader(place, length, is_predictable);
             return std::tuple(all.length, all.may_differ, all.may_be_empty);
           },
           "", {arg("place"), arg("length"), arg("is_predictable")})
      .def("draw",
           [](Self self, Integer supply, bool is_first) {
             const Step::Deal deal = self->it->draw(static_cast<Step::Supply>(supply), is_first);
             return std::tuple(static_cast<Integer>(deal.supply), std::optional<Integer>(deal.lender));
           },
           "", {arg("supply"), arg("is_first")})
      .def("set_apart", [](Self self, bool is_apart) { self->it->set_apart(is_apart); })
      .def("begin_batch", [](Self self, std::optional<Integer> share) { self->it->begin_batch(share); })
      .def("weigh", [](Self self,
                       std::optional<double> weight) { with_torch_errors([&] { self->it->weigh(weight); }); })
      .def("takes_weights_on_device", [](Self self) { return self->it->takes_weights_on_device(); })
      .def("skip_batch", [](Self self, bool lacks_graph) { self->it->skip_batch(lacks_graph); })
      .def("forget_weight", [](Self self) { self->it->forget_weight(); })
      .def("expects_weights", [](Self self) { return self->it->expects_weights(); })
      .def("note_metric", [](Self self, const std::string& name) { self->it->note_metric(name); })
      .def("take_metrics_differ", [](Self self) { return self->it->take_metrics_differ(); })
      .def("before_backward",
           [](Self self, bool averages, double pace) {
             const auto [loss, gradients, needs_device] = self->it->before_backward(averages, pace);
             return std::tuple(loss, gradients, needs_device);
           },
           "", {arg("averages"), arg("pace")})
      .def("after_backward",
           [](Self self, std::optional<Integer> divisor) {
             const auto [numerator, weight, needs_device, first_rank] = self->it->after_backward(divisor);
             return std::tuple(numerator, weight, needs_device, Integer{first_rank});
           })
      .def("paces", [](Self self) { return self->it->paces(); })
      .def("may_commit", [](Self self) { return self->it->may_commit(); })
      .def("end_step", [](Self self) { self->it->end_step(); })
      .def("take_work", [](Self self) { return self->it->take_work(); })
      .def("end_batch",
           [](Self self, bool has_stepped, bool are_hosts_in_touch) {
             return self->it->end_batch(has_stepped, are_hosts_in_touch);
           },
           "", {arg("has_stepped"), arg("are_hosts_in_touch")})
      .def("boundary", [](Self self, const std::string& place) { return self->it->boundary(place); })
      .def("take_actions",
           [](Self self, Integer moment, bool has_stepped) {
             return self->it->take_actions(static_cast<Step::Moment>(moment), has_stepped);
           },
           "", {arg("moment"), arg("has_stepped")});
}

void bind_strategy(torch::Library& library) {
  library.class_<Replica>("_Replica")
      .def("reduce", &Replica::reduce)
      .def("reduce_gradient", &Replica::reduce_gradient)
      .def("end_round", &Replica::end_round)
      .def("compresses", &Replica::compresses)
      .def("summary", &Replica::summary)
      .def("report", &Replica::report)
      .def("needs_optimizers", &Replica::needs_optimizers)
      .def("assign_optimizers", &Replica::assign_optimizers)
      .def("parameters_to_probe", &Replica::parameters_to_probe)
      .def("assign_second_moments", &Replica::assign_second_moments);
  library.class_<Strategy>("Strategy")
      .def(torch::init<Strategy::Arguments>())
      // The spawn start method pickles the strategy, before it has a model.
      .def_pickle([](const c10::intrusive_ptr<Strategy>& self) { return self->arguments(); },
                  [](Strategy::Arguments state) { return c10::make_intrusive<Strategy>(std::move(state)); })
      .def("restart", &Strategy::restart)
      .def("note_options",
           [](Ref<Strategy> self, bool has_global_batch, bool balance, Integer sync_every,
              Integer sync_warmup) {
             self->note_options({has_global_batch, balance, sync_every, sync_warmup});
           },
           "", {arg("has_global_batch"), arg("balance"), arg("sync_every"), arg("sync_warmup")})
      .def("bind", &Strategy::bind)
      .def("check_patterns", &Strategy::check_patterns)
      .def("follow_step", &Strategy::follow_step)
      .def("end_step", &Strategy::end_step)
      .def("ignore_steps", &Strategy::ignore_steps)
      .def("step", &Strategy::step)
      .def("choice", &Strategy::choice)
      .def("resume_choice", &Strategy::resume_choice)
      .def("turn_to", &Strategy::turn_to)
      .def("take_pace", &Strategy::take_pace)
      .def("take_notices", &Strategy::take_notices)
      .def("ranks", &Strategy::ranks)
      .def("resume", &Strategy::resume)
      .def("metrics", &Strategy::metrics)
      .def("stats", &Strategy::stats);
  library.def("_describe_slowest_link", describe_slowest_link);
}

void bind_replicas(torch::Library& library) {
  library.class_<OuterOptimizer>("_OuterOptimizer")
      .def(torch::init([](c10::intrusive_ptr<Replica> replica, const ProcessGroupPtr& host,
                          const OuterOptimizer::Arguments& arguments, Integer steps,
                          const OuterOptimizer::Shards& shards) {
        return c10::make_intrusive<OuterOptimizer>(std::move(replica), adapter::group_of(*host), arguments,
                                                   steps, shards);
      }))
      .def("follow", &OuterOptimizer::follow)
      .def("steps", &OuterOptimizer::steps)
      .def("is_apart", &OuterOptimizer::is_apart)
      .def("end_step", &OuterOptimizer::end_step)
      .def("average", &OuterOptimizer::average)
      .def("state", &OuterOptimizer::state)
      .def("resume", &OuterOptimizer::resume);
  library.class_<DriftCheck>("_DriftCheck")
      .def(torch::init([](const ProcessGroupPtr& process_group, const std::string& processor,
                          const std::vector<DriftCheck::Parameter>& parameters) {
        return c10::make_intrusive<DriftCheck>(adapter::group_of(*process_group), processor, parameters);
      }))
      .def("is_due", &DriftCheck::is_due)
      .def("see_batch", &DriftCheck::see_batch)
      .def("count_reduction", &DriftCheck::count_reduction)
      .def("count_step", &DriftCheck::count_step)
      .def("start", &DriftCheck::start)
      .def("finish", &DriftCheck::finish)
      .def("has_found_drift", &DriftCheck::has_found_drift);
  library.def("_hosts", hosts_of);
  library.def("_plan_mesh", plan_mesh);
}

// For the calls that the shim makes. `end_purpose` must follow, on the same thread.
thread_local std::vector<std::unique_ptr<group::Purpose>> shim_purposes;

void bind_failure(torch::Library& library) {
  library.def("_announce_failure", announce_failure);
  library.def("_explain_mismatch", explain_mismatch);
  library.def("_fail_at_exit", fail_at_exit);
  library.def("_begin_purpose", [](std::string text, const std::string& kind) {
    shim_purposes.push_back(std::make_unique<group::Purpose>(std::move(text), kind));
  });
  library.def("_end_purpose", [] { shim_purposes.pop_back(); });
}

void bind_options(torch::Library& library) {
  using Given = std::tuple<std::string, std::string, std::string, double>;
  library.def("_check_options((str, str, str, float)[] arguments, str[] facts) -> ()",
              [](const std::vector<Given>& given, const std::vector<std::string>& facts) {
                const auto arguments = c10::fmap(given, [](const Given& each) {
                  const auto& [name, type, text, number] = each;
                  return Argument{name, type, text, number};
                });
                with_torch_errors([&] {
                  try {
                    check_options(arguments, facts);
                  } catch (const WrongType& error) {
                    C10_THROW_ERROR(TypeError, error.what());
                  }
                });
              });
}

void bind_data(torch::Library& library) {
  library.class_<Shares>("_Shares")
      .def(torch::init<Integer, Integer, Integer, Integer, bool, std::optional<Integer>>())
      .def("batches", &Shares::batches)
      .def("begin_epoch", &Shares::begin_epoch)
      .def("share", &Shares::share)
      .def("draw", &Shares::draw)
      .def("balance", &Shares::balance);
  library.def(
      "_find_resumption(int[] epochs, int[] batches, bool is_last_batch, int accumulation) -> (int epoch, "
      "bool is_within, int batches, bool is_last_batch, int debt)",
      [](const std::vector<Integer>& epochs, const std::vector<Integer>& batches, bool is_last,
         Integer accumulation) {
        const auto counts = [](const std::vector<Integer>& of) {
          return Counts{of.at(0), of.at(1), of.at(2), of.at(3)};
        };
        const Resumption found = find_resumption({counts(epochs), counts(batches), is_last, accumulation});
        return std::tuple(found.epoch, found.is_within, found.batches, found.is_last_batch,
                          static_cast<Integer>(found.debt));
      });
  library.def(
      "_end_epoch_early(int batches, float length, bool was_last_batch) -> (bool steps_schedulers, bool "
      "owes_validation)",
      [](Integer batches, double length, bool was_last_batch) {
        const EarlyEnd end = end_epoch_early(batches, length, was_last_batch);
        return std::tuple(end.steps_schedulers, end.owes_validation);
      });
  library.def("_batch_to_resume_at(int batch, int saved_length, int length, int accumulation) -> int",
              batch_to_resume_at);
}

void bind_rescue(torch::Library& library) {
  using Traits = c10::Dict<std::string, std::string>;
  library.def(
      "_check_rescue(str path, int version, Dict(str, str) saved, int saved_ranks, Dict(str, str) own, "
      "int ranks) -> ()",
      [](const std::string& path, Integer version, const Traits& saved, Integer saved_ranks,
         const Traits& own, Integer ranks) {
        const auto run_of = [](const Traits& traits, Integer count) {
          RunTraits run{{}, count};
          for (const auto& trait : traits) run.traits[trait.key()] = trait.value();
          return run;
        };
        with_torch_errors(
            [&] { check_rescue(path, version, run_of(saved, saved_ranks), run_of(own, ranks)); });
      });
  // A label is the fields of a RescueLabel, or empty.
  library.def("_should_replace_rescue(int[] held, int[] own) -> bool",
              [](const std::vector<Integer>& held, const std::vector<Integer>& own) {
                const auto label = [](const std::vector<Integer>& of) {
                  return RescueLabel{of.at(0), of.at(1), of.at(2), of.at(3) != 0};
                };
                return should_replace(held.empty() ? std::nullopt : std::optional(label(held)), label(own));
              });
  // Each has its name, step and start, and whether it is whole. With a layout, the newest whole one must have
  // it.
  library.def(
      "_sharded_rescues(str path, str[] files, int[] layout) -> ((str, int, int, bool)[])",
      [](const std::string& path, const std::vector<std::string>& files, const std::vector<Integer>& layout) {
        const std::vector<ShardedRescue> rescues = sharded_rescues(files);
        const auto whole = std::ranges::find_if(rescues, &ShardedRescue::is_whole);
        if (whole != rescues.end() && !layout.empty())
          with_torch_errors([&] { check_layout(path, *whole, layout.at(0), layout.at(1)); });
        return c10::fmap(rescues, [](const ShardedRescue& each) {
          return std::tuple(each.name, each.step, each.start, each.is_whole());
        });
      });
  library.def("_outdated_shards(str[] files, str job) -> str[]", outdated_files);
  library.def("_check_shards_version(str path, int version) -> ()",
              [](const std::string& path, Integer version) {
                with_torch_errors([&] { check_shards_version(path, version); });
              });
  library.def("_warning_about_launcher(str launcher, float? rescue_every) -> str", warning_about_launcher);
}

void bind_quorum(torch::Library& library) {
  using Self = Ref<Held<Quorum>>;
  const auto duration = [](double seconds) { return Duration(std::llround(1000 * seconds)); };
  library.class_<Held<Quorum>>("_Quorum")
      .def(torch::init([](std::string job, Integer rank, Integer ranks, Integer min_ranks,
                          std::string main_host, Integer main_port) {
             return with_torch_errors([&] {
               return hold(std::make_shared<Quorum>(
                   Quorum::Options{std::move(job), static_cast<int>(rank), static_cast<int>(ranks), min_ranks,
                                   std::move(main_host), static_cast<int>(main_port),
                                   group::Config::read().liveness_timeout}));
             });
           }),
           "", {arg("job"), arg("rank"), arg("ranks"), arg("min_ranks"), arg("main_host"), arg("main_port")})
      .def("close", [](Self self) { self->it.reset(); })
      .def("process", [](Self self) { return self->it->process(); })
      .def("is_late", [=](Self self, double seconds) { return self->it->is_late(duration(seconds)); })
      .def("begin",
           [](Self self, const ProcessGroupPtr& world, const std::vector<Integer>& processes,
              const std::string& greeting) {
             const auto address = [](const control::Directory::Entry& each) { return each.endpoint.address; };
             const auto bytes = std::as_bytes(std::span(greeting));
             self->it->begin(c10::fmap(adapter::group_of(*world)->monitor()->directory().entries, address),
                             processes, {bytes.begin(), bytes.end()});
           },
           "", {arg("world"), arg("processes"), arg("greeting")})
      .def("greeting",
           [](Self self) {
             const Blob bytes = self->it->greeting();
             return std::string(reinterpret_cast<const char*>(bytes.data()), bytes.size());
           })
      .def("ask_for_seat",
           [=](Self self, double seconds) {
             return static_cast<Integer>(self->it->ask_for_seat(duration(seconds)));
           })
      .def("watch_door",
           [](Self self, Ref<Held<Step>> step) {
             self->it->watch_door([it = step->it] { it->wish(kRegroup); });
           })
      // Returns whether this process has a seat, and why the fit cannot go on if it cannot.
      .def("regroup",
           [](Self self, const std::optional<ProcessGroupPtr>& world, bool admits) {
             const std::vector<int> lost =
                 world ? adapter::group_of(**world)->monitor()->lost_ranks() : std::vector<int>();
             try {
               return std::tuple(self->it->regroup(lost, admits), std::string());
             } catch (const NoQuorum& error) {
               self->it->leave();
               return std::tuple(false, std::string(error.what()));
             }
           },
           "", {arg("world"), arg("admits")})
      .def("generation", [](Self self) { return self->it->generation(); })
      .def("members", [](Self self) { return c10::fmap<Integer>(self->it->members()); })
      .def("serve_store", [](Self self, Integer port) { self->it->serve_store(static_cast<int>(port)); })
      .def("find_store",
           [](Self self) {
             const Endpoint store = self->it->find_store().value_or(Endpoint());
             return std::tuple(store.address, Integer{store.port});
           })
      .def("find_obstacle",
           [](Self self) {
             std::optional<std::string> obstacle = self->it->find_obstacle();
             if (obstacle) group::registry::abandon_creation(obstacle);
             return obstacle;
           })
      .def("settle", [](Self self, const std::vector<std::string>& hosts) { return self->it->settle(hosts); })
      .def("confirm_seat", [](Self self) { self->it->confirm_seat(); })
      .def("leave", [](Self self) { self->it->leave(); })
      .def("finish", [](Self self) { self->it->finish(); });
  library.def("_plan_healing(int[] marks, bool are_alike) -> (int? source, bool is_needed)",
              [](const std::vector<Integer>& marks, bool are_alike) {
                const std::optional<Healing> plan = plan_healing(marks, are_alike);
                return std::tuple(plan ? std::optional<Integer>(plan->source) : std::nullopt,
                                  plan && plan->is_needed);
              });
  library.def("_why_not_to_regroup(str launcher) -> str", why_not_to_regroup);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cgx, library) {
  bind_team(library);
  bind_step(library);
  bind_strategy(library);
  bind_replicas(library);
  bind_failure(library);
  bind_options(library);
  bind_data(library);
  bind_rescue(library);
  bind_quorum(library);
}

}  // namespace cgx::strategy
