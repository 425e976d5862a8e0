"""Gives the ranks of a new generation one state, from the memory of the rank that has got furthest."""

import dataclasses
import io

import torch
import torch.distributed as dist

from lightning_cgx._backend.purpose import purpose
from lightning_cgx._formats import ENTRY, Place
from lightning_cgx._lightning import private
from lightning_cgx._lightning.hints import Checkpoint, Trainer
from lightning_cgx._team import Team
from lightning_cgx._torch import ddp, gradients, torchmetrics

_LIVE = "lightning_cgx_live"  # what a checkpoint lacks, as a restarted script would set it up anew


@dataclasses.dataclass
class State:
    """A copy of a fit at one of its marks, and this rank's place in it. It may be none."""

    mark: int = 0
    data: bytes = b""
    place: Place = dataclasses.field(default_factory=Place)

    @classmethod
    def of(cls, trainer: Trainer, mark: int, checkpoint: Checkpoint, seat: int) -> "State":
        module = trainer.lightning_module
        names = {each: name for name, each in module.named_parameters()}
        checkpoint[_LIVE] = {
            "training": {name: each.training for name, each in module.named_modules()},
            "frozen": [name for each, name in names.items() if not each.requires_grad],
            "groups": [
                [[names.get(each) for each in group["params"]] for group in optimizer.param_groups]
                for optimizer in trainer.optimizers
            ],
        }
        return cls(mark, _saved(checkpoint), checkpoint[ENTRY]["places"][seat])

    def checkpoint(self) -> Checkpoint:
        return torch.load(io.BytesIO(self.data), map_location="cpu", weights_only=False)

    def healed(self, team: Team, *, are_alike: bool) -> "State":
        """Returns the furthest state of all ranks. This is a collective."""
        marks = team.gather(self.mark, "the search for the furthest state")
        source, is_needed = torch.ops.cgx._plan_healing(marks, are_alike)
        if source is None:
            return State()
        data = team.broadcast(self.data, source, "the furthest state") if is_needed else self.data
        is_behind = are_alike and self.mark != marks[source]
        healed = State(marks[source], self.data if are_alike and not is_behind else data, self.place)
        if not are_alike:
            healed.data = _saved(self._merged_into(healed.checkpoint(), team, sum(map(bool, marks))))
        if is_behind or not self.mark:
            healed.place = place = healed.checkpoint()[ENTRY]["places"][team.seat]
            if own := self.place.get("metrics"):  # not all of these are shared in every step
                shared = place.get("metrics") or own
                place["metrics"] = shared | {"torchmetrics": own["torchmetrics"] | shared["torchmetrics"]}
        return healed

    def _merged_into(self, furthest: Checkpoint, team: Team, count: int) -> Checkpoint:
        """Hosts that train apart take the mean of their weights, and keep their optimizers' states.

        `count` ranks have a state.
        """
        if not any(each["anchors"] for each in furthest[ENTRY].get("outer", ())):
            return furthest
        own = self.checkpoint() if self.mark else furthest
        for name, each in furthest["state_dict"].items():
            if torch.is_tensor(each) and each.is_floating_point():
                change = (own["state_dict"][name] - each).contiguous()
                with purpose("the mean of the hosts' weights", "weights"):
                    dist.all_reduce(change, group=team.world)
                furthest["state_dict"][name] = each + change / count
        marks = team.gather(self.mark, "the search for the host's furthest state", within_host=True)
        source = torch.ops.cgx._plan_healing(marks, True)[0] or 0
        states = team.broadcast(own["optimizer_states"], source, "the host's optimizers", team.host)
        for each, hosts in zip(furthest["optimizer_states"], states, strict=True):
            each["state"] = hosts["state"]
        return furthest


def _saved(checkpoint: Checkpoint) -> bytes:
    torch.save(checkpoint, data := io.BytesIO())
    return data.getvalue()


def unwind(trainer: Trainer, forward: object) -> None:
    """Clears away what a loop leaves behind when an exception passes through it. `forward` is the model's."""
    module, strategy = trainer.lightning_module, trainer.strategy
    vars(module)["forward"], trainer.training = forward, True
    if isinstance(strategy.model, torch.nn.parallel.DistributedDataParallel):
        strategy.model = ddp.unwrap(strategy.model)
    if scaler := getattr(trainer.precision_plugin, "scaler", None):
        gradients.forget_step(scaler)
    private.forget_loops(trainer)
    for metric in torchmetrics.metrics_in(module).values():
        metric.reset()


def set_up_as_source(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """Hooks may have frozen layers, or added them to an optimizer, since the fit began."""
    module, live = trainer.lightning_module, checkpoint.pop(_LIVE)
    for name, each in module.named_modules():
        each.training = live["training"].get(name, each.training)
    parameters, frozen = dict(module.named_parameters()), set(live["frozen"])
    for name, each in parameters.items():
        each.requires_grad_(name not in frozen)
    for optimizer, groups in zip(trainer.optimizers, live["groups"], strict=True):
        if [len(each["params"]) for each in optimizer.param_groups] != list(map(len, groups)):
            optimizer.param_groups[:] = [{"params": [parameters[name] for name in each]} for each in groups]
