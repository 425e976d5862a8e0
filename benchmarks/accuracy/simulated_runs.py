"""Trains a GPT on simulated ranks, which average their gradients or train apart."""

import math
import statistics
from collections.abc import Iterator

import torch
from optimizers import OPTIMIZERS, adamw
from remedies import REMEDIES
from simulated_ranks import average, side_by_side
from tasks import WARM_UP_STEPS, Gpt, LongGpt, SmallGpt, WideGpt
from torch.nn.utils import parameters_to_vector
from torch.optim import Optimizer

MODELS: dict[str, type[Gpt]] = {"small": SmallGpt, "wide": WideGpt, "long": LongGpt}
FRAGMENTS = 8


def start(model: str, seed: int) -> Gpt:
    torch.manual_seed(seed)
    return MODELS[model]()


def backward_passes(model: Gpt, ranks: int, seed: int, steps: int) -> Iterator[int]:
    """Yields the number of each step, once each rank has the gradient of its own batch."""
    model.batch_size = model.simulated_batch_size
    for step, batch in enumerate(model.batches(seed, 0, 1, steps)):
        model.zero_grad()
        (ranks * model.training_step(batch)).backward()
        yield step


def schedules_for(optimizers: list[Optimizer], steps: int) -> list[torch.optim.lr_scheduler.LambdaLR]:
    def factor(step: int) -> float:
        return min((step + 1) / WARM_UP_STEPS, (1 + math.cos(math.pi * step / steps)) / 2)

    return [torch.optim.lr_scheduler.LambdaLR(each, factor) for each in optimizers]


def seed_of(seed: int, step: int, parameter: int) -> int:
    return seed << 40 | step << 16 | parameter


def together(
    *,
    model: str,
    optimizer: str,
    rate: float,
    ranks: int,
    steps: int,
    seed: int,
    bits: tuple[int, ...] = (),
    remedy: str = "",
) -> float:
    """Returns the held-out loss. Takes a remedy, or the bits for the parameters of each of the optimizers."""
    net, changed = start(model, seed), REMEDIES[remedy]() if remedy else None
    copies = side_by_side(net, ranks) if ranks > 1 else net
    optimizers = OPTIMIZERS[optimizer](net, rate)
    bits_of = {
        parameter: own_bits
        for each, own_bits in zip(optimizers, bits, strict=False)
        for group in each.param_groups
        for parameter in group["params"]
    }
    schedule_free = [each for each in optimizers if hasattr(each, "eval")]
    schedules = [] if schedule_free else schedules_for(optimizers, steps)
    pairs = list(zip(net.parameters(), copies.parameters(), strict=True)) if ranks > 1 else []
    for each in schedule_free:
        each.train()
    for step in backward_passes(copies, ranks, seed, steps):
        gradients = [stack.grad.contiguous() for _, stack in pairs]
        means = changed.average(gradients, seed_of(seed, step, 0)) if changed else []
        for number, (parameter, _) in enumerate(pairs):
            own_seed = seed_of(seed, step, number)
            parameter.grad = (
                means[number] if means else average(gradients[number], bits_of[parameter], own_seed)
            )
        torch.nn.utils.clip_grad_norm_(net.parameters(), net.clip, foreach=True)
        for each in *optimizers, *schedules:
            each.step()
        for parameter, stack in pairs:
            stack.detach().copy_(parameter.detach())
    for each in schedule_free:
        each.eval()
    return net.held_out()[0]


def rounding_errors(*, model: str, rate: float, ranks: int, steps: int, seed: int) -> dict[str, float]:
    """Returns each remedy's squared error over the gradients' squares, in some steps of an exact run."""
    copies = side_by_side(start(model, seed), ranks)
    stacks = list(copies.parameters())
    [schedule] = schedules_for([optimizer := adamw(stacks, rate)], steps)
    errors: dict[str, list[float]] = {name: [] for name in REMEDIES}
    for step in backward_passes(copies, ranks, seed, steps):
        gradients = [each.grad.contiguous() for each in stacks]
        means = [each.mean(0) for each in gradients]
        for name in REMEDIES if step % WARM_UP_STEPS == WARM_UP_STEPS - 1 else ():
            rounded = REMEDIES[name]().average(gradients, seed_of(seed, step, 0))
            exact = parameters_to_vector(means)
            errors[name].append(((parameters_to_vector(rounded) - exact).norm() / exact.norm()).item() ** 2)
        for stack, mean in zip(stacks, means, strict=True):
            stack.grad.copy_(mean)
        clip_each_rank(stacks, copies.clip)
        optimizer.step()
        schedule.step()
    return {name: statistics.mean(each) for name, each in errors.items()}


@torch.no_grad()
def clip_each_rank(stacks: list[torch.Tensor], limit: float) -> None:
    norms = torch.stack([each.grad.flatten(1).norm(dim=1) for each in stacks]).norm(dim=0)
    factors = (limit / (norms + 1e-6)).clamp(max=1)
    for each in stacks:
        each.grad.mul_(factors.view(-1, *[1] * (each.dim() - 1)))


def outer_defaults(hosts: int, every: int) -> dict[str, float]:
    """The strategy's, for two hosts and for four or more."""
    rate, momentum = (0.6, 0.7) if hosts == 2 else (0.5, 0.8) if every < 24 else (0.8, 0.7)
    return {"outer_lr": rate, "outer_momentum": momentum}


class Outer:
    """The arithmetic of strategy/replicas/outer_optimizer.cpp, for a round that is spread out."""

    def __init__(
        self, stacks: list[torch.Tensor], every: int, bits: int, rate: float, momentum: float, seed: int
    ) -> None:
        self.stacks, self.every, self.rate, self.momentum, self.seed = stacks, every, rate, momentum, seed
        self.bits = bits
        self.anchors = [each[0].clone() for each in stacks]
        self.momenta = [torch.zeros_like(each, dtype=torch.bfloat16) for each in self.anchors]
        self.fragments: list[list[int]] = [[] for _ in range(FRAGMENTS)]
        for number in sorted(range(len(stacks)), key=lambda each: -stacks[each].numel()):
            min(self.fragments, key=lambda own: sum(stacks[each].numel() for each in own)).append(number)
        self.travelling: dict[int, torch.Tensor] = {}
        self.steps = 0

    def mean_change(self, number: int) -> torch.Tensor:
        changes = self.stacks[number] - self.anchors[number]
        return average(changes, self.bits, seed_of(self.seed, self.steps, number))

    def receive(self) -> None:
        for number, change in self.travelling.items():
            change *= FRAGMENTS / (FRAGMENTS - 1)
            momentum = self.momentum * self.momenta[number].float() + change
            self.momenta[number].copy_(momentum)
            self.anchors[number] += self.rate * (change + self.momentum * momentum)
            self.stacks[number].copy_(self.anchors[number])

    def end_step(self) -> None:
        self.steps += 1
        turn = self.steps * FRAGMENTS // self.every
        if turn != (self.steps - 1) * FRAGMENTS // self.every:
            self.receive()
            self.travelling = {each: self.mean_change(each) for each in self.fragments[turn % FRAGMENTS]}

    def mean(self) -> list[torch.Tensor]:
        self.receive()
        return [anchor + self.mean_change(number) for number, anchor in enumerate(self.anchors)]


def apart(
    *,
    model: str,
    rate: float,
    hosts: int,
    outer_lr: float,
    outer_momentum: float,
    steps: int,
    seed: int,
    every: int = 32,
    bits: int = 4,
) -> float:
    """Returns the held-out loss under AdamW with sync_every, and one rank on each host."""
    warm_up, net = 100, start(model, seed)
    copies = side_by_side(net, hosts)
    stacks = list(copies.parameters())
    optimizer = adamw(stacks, rate)
    [schedule] = schedules_for([optimizer], steps)
    for step in backward_passes(copies, hosts, seed, steps):
        if step == warm_up:
            outer = Outer([each.detach() for each in stacks], every, bits, outer_lr, outer_momentum, seed)
        for number, stack in enumerate(stacks if step < warm_up else ()):
            stack.grad.copy_(average(stack.grad.contiguous(), bits, seed_of(seed, step, number)))
        clip_each_rank(stacks, net.clip)
        optimizer.step()
        schedule.step()
        if step >= warm_up:
            outer.end_step()
    for parameter, mean in zip(net.parameters(), outer.mean(), strict=True):
        parameter.detach().copy_(mean)
    return net.held_out()[0]
