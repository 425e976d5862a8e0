"""Ways to lessen what 2 bits cost. None is in the library; docs/accuracy.md says why."""

import dataclasses
import functools

import torch
from simulated_ranks import BLOCK, is_exact, scales_of, through_codec

BITS = 2
STEP = 1.05  # of four even levels, in deviations of a Gaussian
LEAST_SCALE = 1e-25  # an error that is fed back fades, and must not be divided by zero


def with_stratified_dither(parts: torch.Tensor, seed: int) -> torch.Tensor:
    """All ranks rotate alike, and shift their levels by even shares of a step, so that errors may cancel."""
    ranks, random = len(parts), torch.Generator().manual_seed(seed)
    hadamard = functools.reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * (BLOCK.bit_length() - 1))
    rotation = hadamard * torch.randn(BLOCK, 1, generator=random).sign() / BLOCK**0.5
    rotated = parts.view(ranks, -1, BLOCK) @ rotation
    energy = rotated.square().sum(2, keepdim=True)
    shift = (torch.rand(rotated.shape[1:], generator=random) + torch.arange(ranks).view(-1, 1, 1) / ranks) % 1
    levels = (rotated / (STEP * (energy / BLOCK).sqrt()) + shift - 0.5).floor().clamp(-2, 1) + 1 - shift
    unbiased = levels * energy / (levels * rotated).sum(2, keepdim=True)
    return (unbiased.nan_to_num(0) @ rotation.T).view_as(parts)


def bits_by_block(gradients: list[torch.Tensor]) -> list[torch.Tensor]:
    """A block gets a bit more for twice the size, which gives the least squared error. Their mean is BITS."""
    energies = [each.view(len(each), -1, BLOCK).square().mean((0, 2)) for each in gradients]
    sizes = [each.log2() / 2 for each in energies]
    together, low, high = torch.cat(sizes), -64.0, 64.0
    for _ in range(14):
        middle = (low + high) / 2
        is_over = (together + middle).round().clamp(1, 8).mean() > BITS
        low, high = (low, middle) if is_over else (middle, high)
    return [(each + low).round().clamp(1, 8).int() for each in sizes]


def through_codec_by_block(values: torch.Tensor, bits: torch.Tensor, seed: int) -> torch.Tensor:
    blocks = values.view(-1, len(bits), BLOCK).clone()
    for each in bits.unique().tolist():
        blocks[:, bits == each] = through_codec(blocks[:, bits == each], each, seed + (each << 8))
    return blocks.view_as(values)


@dataclasses.dataclass
class Remedy:
    """The all-reduce of simulated_ranks.average at 2 bits, with one thing changed."""

    sum_bits: int = BITS
    varies_bits: bool = False
    scale_power: float = 1
    is_stratified: bool = False
    feedback: float = 0  # the share of a rank's rounding errors that it adds to its next gradient
    errors: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict, init=False)

    def average(self, gradients: list[torch.Tensor], seed: int) -> list[torch.Tensor]:
        """Takes each parameter's gradients, by rank."""
        means = [each.mean(0) for each in gradients]
        packed = {
            n: each + self.errors.get(n, 0) for n, each in enumerate(gradients) if not is_exact(each[0])
        }
        scales = [scales_of(each).nan_to_num(0, 0).clamp(min=LEAST_SCALE) for each in packed.values()]
        widths = bits_by_block([*packed.values()]) if self.varies_bits else [None] * len(scales)
        for number, scale, bits in zip(packed, scales, widths, strict=True):
            means[number] = self.reduce(number, packed[number], scale**self.scale_power, bits, seed + number)
        return means

    def reduce(
        self, number: int, values: torch.Tensor, scales: torch.Tensor, bits: torch.Tensor | None, seed: int
    ) -> torch.Tensor:
        def rounded(exact: torch.Tensor, usual_bits: int, seed: int) -> torch.Tensor:
            if bits is not None:
                return through_codec_by_block(exact, bits, seed)
            return through_codec(exact, usual_bits, seed)

        ranks = len(values)
        parts = (values / scales).view(ranks, ranks, -1)  # by sender and owner
        received = (
            with_stratified_dither(parts, seed) if self.is_stratified else rounded(parts, BITS, 2 * seed)
        )
        received.diagonal().copy_(parts.diagonal())
        mean = received.mean(0)
        result = rounded(mean, self.sum_bits, 2 * seed + 1)
        if self.feedback:
            lost = parts - received
            lost.diagonal().copy_(ranks * (mean - result).T)
            self.errors[number] = lost.view_as(values).mul_(self.feedback * scales)
        return result.view_as(scales) * scales


REMEDIES = {
    "nothing": Remedy,
    "bits by block": functools.partial(Remedy, varies_bits=True),
    "softer scales": functools.partial(Remedy, scale_power=0.5),
    "stratified rounding": functools.partial(Remedy, is_stratified=True),
    "3 bits for the sum": functools.partial(Remedy, sum_bits=3),
    "feedback": functools.partial(Remedy, feedback=0.9),
}
