// All that Python sees of this directory.

#include <ATen/ATen.h>
#include <torch/library.h>

#include "environments/libraries.h"
#include "ops/c10d/bindings.h"
#include "ops/group/description.h"
#include "ops/group/gpu/kernel.h"
#include "ops/group/registry.h"
#include "ops/group/work.h"
#include "strategy/crossing.h"
#include "strategy/data/cursor.h"
#include "strategy/data/draws.h"
#include "strategy/data/progress.h"
#include "strategy/data/shares.h"
#include "strategy/faults/failure.h"
#include "strategy/options.h"
#include "strategy/quorum/quorum.h"
#include "strategy/replicas/drift.h"
#include "strategy/replicas/mesh.h"
#include "strategy/replicas/outer_optimizer.h"
#include "strategy/replicas/usage.h"
#include "strategy/rescue/marks.h"
#include "strategy/rescue/rescue.h"
#include "strategy/rescue/writers.h"
#include "strategy/step/device_weights.h"
#include "strategy/step/group_team.h"
#include "strategy/step/metrics.h"
#include "strategy/step/step.h"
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

void bind_team(torch::Library& library) {
  using Metric = Ref<Held<Team::Exchange>>;
  library.class_<Held<Team::Exchange>>("_PostedMetric")
      .def("has_arrived", method(&Team::Exchange::has_arrived))
      .def("reduce", [](Metric self, const std::string& op) { return reduce_metric(self->it->wait(), op); });

  library.class_<Held<Subteam>>("_Subteam").def("scope", [](Ref<Held<Subteam>> self) {
    return static_cast<Integer>(self->it->scope);
  });

  library.class_<Held<GroupTeam>>("_Team")
      .def(torch::init([](const ProcessGroupPtr& world, const ProcessGroupPtr& host, Integer generation) {
             return hold(std::make_shared<GroupTeam>(adapter::group_of(*world), adapter::group_of(*host),
                                                     generation));
           }),
           "", {arg("world"), arg("host"), arg("generation")})
      .def("add",
           [](Ref<Held<GroupTeam>> self, const ProcessGroupPtr& group) {
             return hold(
                 std::make_shared<Subteam>(Subteam{self->it, self->it->add(adapter::group_of(*group))}));
           })
      .def("disband", method(&GroupTeam::disband))
      .def("post_metric", method(&GroupTeam::post_metric), "",
           {arg("name"), arg("stage"), arg("value"), arg("weight"), arg("within_host")})
      .def("expect_all_to_live", method(&GroupTeam::expect_all_to_live))
      .def("announce_failure", method(&GroupTeam::announce_failure));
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

  auto step = library.class_<Held<Step>>("_Step");
  bind_places(step);
  step.def(constructor<Step, std::shared_ptr<GroupTeam>>())
      .def("wish", method(&Step::wish))
      .def("poll", method(&Step::poll))
      .def("meet_within_host", method(&Step::meet_within_host))
      .def("start_loader", method(&Step::start_loader), "",
           {arg("place"), arg("length"), arg("is_predictable")})
      .def("draw", method(&Step::draw), "", {arg("supply"), arg("is_first"), arg("is_amid_step")})
      .def("set_apart", method(&Step::set_apart))
      .def("begin_batch", method(&Step::begin_batch))
      .def("weigh", method(&Step::weigh))
      .def("takes_weights_on_device", method(&Step::takes_weights_on_device))
      .def("skip_batch", method(&Step::skip_batch))
      .def("forget_weight", method(&Step::forget_weight))
      .def("expects_weights", method(&Step::expects_weights))
      .def("note_metric", method(&Step::note_metric))
      .def("take_metrics_differ", method(&Step::take_metrics_differ))
      .def("before_backward", method(&Step::before_backward), "", {arg("averages"), arg("pace")})
      .def("after_backward", method(&Step::after_backward))
      .def("paces", method(&Step::paces))
      .def("may_commit", method(&Step::may_commit))
      .def("end_step", method(&Step::end_step))
      .def("take_work", method(&Step::take_work))
      .def("end_turn", method(&Step::end_turn), "", {arg("model"), arg("optimizer"), arg("own")})
      .def("end_batch", method(&Step::end_batch), "", {arg("has_stepped"), arg("are_hosts_in_touch")})
      .def("boundary", method(&Step::boundary))
      .def("take_actions", method(&Step::take_actions), "", {arg("moment"), arg("has_stepped")});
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
      .def("bind",
           [](Ref<Strategy> self, Ref<Held<Subteam>> ranks, Ref<Held<Subteam>> timed,
              const std::vector<Strategy::Use>& uses, Integer exact_bytes, Integer shards,
              bool reduces_all_shards, const std::optional<c10::intrusive_ptr<Replica>>& earlier) {
             return self->bind(*ranks->it, *timed->it, uses, {exact_bytes, shards, reduces_all_shards},
                               earlier ? earlier->get() : nullptr);
           },
           "",
           {arg("ranks"), arg("timed"), arg("uses"), arg("exact_bytes"), arg("shards"),
            arg("reduces_all_shards"), arg("earlier")})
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
      .def(torch::init([](c10::intrusive_ptr<Replica> replica, Ref<Held<Subteam>> host,
                          const OuterOptimizer::Arguments& arguments, Integer steps,
                          const OuterOptimizer::Shards& shards) {
        return c10::make_intrusive<OuterOptimizer>(std::move(replica), *host->it, arguments, steps, shards);
      }))
      .def("follow", &OuterOptimizer::follow)
      .def("steps", &OuterOptimizer::steps)
      .def("is_apart", &OuterOptimizer::is_apart)
      .def("end_step", &OuterOptimizer::end_step)
      .def("average", &OuterOptimizer::average)
      .def("state", &OuterOptimizer::state)
      .def("resume", &OuterOptimizer::resume);
  library.class_<DriftCheck>("_DriftCheck")
      .def(torch::init([](Ref<Held<Subteam>> ranks, const std::string& processor,
                          const std::vector<DriftCheck::Parameter>& parameters) {
        return c10::make_intrusive<DriftCheck>(*ranks->it, processor, parameters);
      }))
      .def("is_due", &DriftCheck::is_due)
      .def("see_batch", &DriftCheck::see_batch)
      .def("count_reduction", &DriftCheck::count_reduction)
      .def("count_step", &DriftCheck::count_step)
      .def("start", &DriftCheck::start)
      .def("finish", &DriftCheck::finish)
      .def("has_found_drift", &DriftCheck::has_found_drift);
  library.class_<Held<Usage>>("_Usage")
      .def(constructor<Usage>())
      .def("see_forward", method(&Usage::see_forward))
      .def("has_run", method(&Usage::has_run))
      .def("fill", method(&Usage::fill), "", {arg("module"), arg("trained"), arg("reached"), arg("bare")})
      .def("begin_void", method(&Usage::begin_void))
      .def("end_void", method(&Usage::end_void))
      .def("end_pass", method(&Usage::end_pass))
      .def("used", method(&Usage::used))
      .def("has_doubts", method(&Usage::has_doubts))
      .def("end_step", method(&Usage::end_step));
  library.def("_plan_mesh", [](const ProcessGroupPtr& world, std::optional<Integer> shard_size,
                               Integer tensor_parallel_size) {
    const Mesh mesh = with_torch_errors([&] {
      return plan_mesh(adapter::group_of(*world)->membership().hosts(), shard_size, tensor_parallel_size);
    });
    if (mesh.has_concurrent_groups && group::host_has_gpus()) environments::order_nccl_launches();
    return std::tuple(crossing::to_python(mesh.replicas), mesh.summary);
  });
  library.def("_hosts", [](const ProcessGroupPtr& world) {
    return crossing::to_python(adapter::group_of(*world)->membership().hosts());
  });
  library.def("_route_shards(int[][] hosts, int[][] replicas) -> (bool takes_reduce_scatter, str[] facts)",
              function(route_shards));
}

// For the calls that the shim makes. `end_purpose` must follow, on the same thread.
thread_local std::vector<std::unique_ptr<group::Purpose>> shim_purposes;

void bind_failure(torch::Library& library) {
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

void bind_loaders(torch::Library& library) {
  library.class_<Shares>("_Shares")
      .def(torch::init<Integer, Integer, Integer, Integer, bool, std::optional<Integer>>())
      .def("batches", &Shares::batches)
      .def("begin_epoch", &Shares::begin_epoch)
      .def("share", &Shares::share)
      .def("draw", &Shares::draw)
      .def("balance", &Shares::balance);

  library.class_<Held<Cursor>>("_Cursor")
      .def(constructor<Cursor, Cursor::Loader>(), "",
           {arg("keeps_place"), arg("is_predictable"), arg("has_indices"), arg("workers"), arg("lasts")})
      .def("start", method(&Cursor::start))
      .def("measure", method(&Cursor::measure), "", {arg("length"), arg("limit"), arg("is_fraction")})
      .def("may_draw", method(&Cursor::may_draw))
      .def("is_at_start", method(&Cursor::is_at_start))
      .def("count", method(&Cursor::count), "", {arg("has_batch"), arg("digest")})
      .def("take", method(&Cursor::take))
      .def("is_at_end", method(&Cursor::is_at_end))
      .def("position", method(&Cursor::position))
      .def("go_to", method(&Cursor::go_to), "",
           {arg("batches"), arg("needs_last"), arg("is_over"), arg("dealt"), arg("drawn"), arg("has_ended"),
            arg("first_batch"), arg("missed"), arg("length"), arg("has_states"), arg("has_data_module"),
            arg("have_workers_drawn"), arg("is_absent"), arg("is_numbered_alike")})
      .def("next_move", method(&Cursor::next_move))
      .def("loads_of", method(&Cursor::loads_of))
      .def("way", method(&Cursor::way));

  using Self = Ref<Held<Draws>>;
  library.class_<Held<Draws>>("_Draws")
      .def(constructor<Draws, bool>(), "", {arg("has_global_batch")})
      .def("is_for_training", method(&Draws::is_for_training), "",
           {arg("loader"), arg("has_gradients"), arg("is_in_training_mode"), arg("shuffles")})
      .def("begin_iteration", method(&Draws::begin_iteration), "",
           {arg("iteration"), arg("loader"), arg("trains")})
      .def("add",
           [](Self self, Integer iteration, Integer number, std::optional<Integer> share,
              const std::vector<at::Tensor>& tensors) {
             self->it->add({iteration, number, share}, c10::fmap(tensors, [](const at::Tensor& each) {
                             const c10::weak_intrusive_ptr weak(each.getIntrusivePtr());
                             return Draws::Tensor(
                                 [weak] { return weak.expired() ? nullptr : weak._unsafe_get_target(); });
                           }));
           },
           "", {arg("iteration"), arg("number"), arg("share"), arg("tensors")})
      .def("end_iteration", method(&Draws::end_iteration), "", {arg("iteration"), arg("is_exhausted")})
      .def("iterations", method(&Draws::iterations))
      .def("begin_batch",
           [](Self self, const std::vector<at::Tensor>& tensors, bool only_if_seen) {
             std::set<const void*> arguments;
             for (const at::Tensor& each : tensors) {
               arguments.insert(each.unsafeGetTensorImpl());
               if (each.is_view()) arguments.insert(each._base().unsafeGetTensorImpl());
             }
             return crossing::to_python(self->it->begin_batch(arguments, only_if_seen));
           },
           "", {arg("tensors"), arg("only_if_seen")})
      .def("before_backward", method(&Draws::before_backward))
      .def("has_iteration_ended", method(&Draws::has_iteration_ended));
}

// Lightning's counters come as lists of the four stages.
void bind_progress(torch::Library& library) {
  using Stages = const std::vector<Integer>&;
  static constexpr auto kCounts = [](Stages of) { return Counts{of.at(0), of.at(1), of.at(2), of.at(3)}; };
  library.def(
      "_find_resumption(int[] epochs, int[] batches, bool is_last_batch, int accumulation) -> (int epoch, "
      "bool is_within, int batches, bool is_last_batch, int debt)",
      [](Stages epochs, Stages batches, bool is_last, Integer accumulation) {
        return crossing::to_python(
            find_resumption({kCounts(epochs), kCounts(batches), is_last, accumulation}));
      });
  library.def(
      "_ends_moves_of_batch(int[] batches, bool is_last_batch, float length, bool are_of_epoch) -> bool",
      [](Stages batches, bool is_last, double length, bool are_of_epoch) {
        return ends_moves_of_batch(kCounts(batches), is_last, length, are_of_epoch);
      });
  library.def(
      "_end_epoch_early(int batches, float length, bool was_last_batch) -> (bool steps_schedulers, bool "
      "owes_validation)",
      function(end_epoch_early));
  library.def("_sender_of_checkpoint(int[] with_path, int[] readers, int ranks, bool is_fit) -> int?",
              function(sender_of_checkpoint));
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
  // Each has its name, step and start, and whether it is whole. The newest whole one must have the layout.
  library.def(
      "_sharded_rescues(str path, str[] files, int[] layout) -> ((str, int, int, bool)[])",
      [](const std::string& path, const std::vector<std::string>& files, const std::vector<Integer>& layout) {
        const std::vector<ShardedRescue> rescues = sharded_rescues(files);
        const auto whole = std::ranges::find_if(rescues, &ShardedRescue::is_whole);
        if (whole != rescues.end())
          with_torch_errors([&] { check_layout(path, *whole, layout.at(0), layout.at(1)); });
        return c10::fmap(rescues, [](const ShardedRescue& each) {
          return std::tuple(each.name, each.step, each.start, each.is_whole());
        });
      });
  library.def("_check_shards_version(str path, int version) -> ()", function(check_shards_version));
  library.def("_furthest_rescue(int[][] orders, str[] damages) -> (int? source, str warning)",
              function(furthest_rescue));
  library.def("_warning_about_launcher(str launcher, float? rescue_every) -> str", warning_about_launcher);

  library.class_<Held<Marks>>("_Marks")
      .def(constructor<Marks, Integer>(), "", {arg("last_number")})
      .def("learns_at", method(&Marks::learns_at))
      .def("learn", method(&Marks::learn))
      .def("restless", method(&Marks::restless))
      .def("plan", method(&Marks::plan), "", {arg("moment"), arg("moves_amid_step")})
      .def("settle", method(&Marks::settle))
      .def("commit", method(&Marks::commit))
      .def("has_moved", method(&Marks::has_moved))
      .def("can_roll_back", method(&Marks::can_roll_back));
}

void bind_writers(torch::Library& library) {
  library.class_<Held<Writers>>("_Writers")
      .def("claim", method(&Writers::claim))
      .def("release", method(&Writers::release))
      .def("follow_start", method(&Writers::follow_start))
      .def("remove", method(&Writers::remove))
      .def("may_write", method(&Writers::may_write), "", {arg("is_busy")})
      .def("await_turn", method(&Writers::await_turn), "", {arg("step"), arg("mark")})
      .def("file_for", method(&Writers::file_for), "", {arg("step"), arg("mark")})
      .def("is_wanted", method(&Writers::is_wanted), "", {arg("step"), arg("mark"), arg("is_last")})
      .def("note_written", method(&Writers::note_written), "", {arg("step"), arg("mark"), arg("is_last")})
      .def("await_rest", method(&Writers::await_rest), "", {arg("step"), arg("mark")})
      .def("await_others", method(&Writers::await_others));
  library.def("_file_writers",
              [](Ref<Held<GroupTeam>> team, const std::string& rescue, const std::string& partials) {
                return hold<Writers>(std::make_shared<FileWriters>(team->it, rescue, partials));
              });
  library.def("_shard_writers", [](Ref<Held<GroupTeam>> team, const std::string& rescue,
                                   const crossing::Python<Partition>& twins, Integer tensor_parallel_size) {
    const auto ranks = crossing::from_python<Partition>(twins);
    return hold<Writers>(std::make_shared<ShardWriters>(team->it, rescue, ranks, tensor_parallel_size));
  });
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
  bind_loaders(library);
  bind_progress(library);
  bind_rescue(library);
  bind_writers(library);
  bind_quorum(library);
}

}  // namespace cgx::strategy
