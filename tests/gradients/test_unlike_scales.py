"""Unlike rows, columns and channels each get noise of their own size, and what is left is reported."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_cgx import CgxStrategy, fabric, register_hook
from support.hosts import run_on_hosts
from support.ranks import run_ranks
from support.small_fit import QUIET, Layers, adam, assert_identical, launch, own_batches, squared_error

HURTS = "cgx: compression adds enough noise"


class Given(nn.Module):
    """Its gradient is its input."""

    def __init__(self, like):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros_like(like))

    def forward(self, gradient):
        return (self.weight * gradient).sum()


def noise(shape, *seeds):
    return torch.randn(shape, generator=torch.Generator().manual_seed(hash(seeds) % 2**32))


def average(gradients, **arguments):
    """Of each rank's gradient: the hook's, and the exact one."""
    own = gradients[dist.get_rank()]
    model = DistributedDataParallel(Given(own))
    register_hook(model, **arguments)
    model(own).backward()
    return model.module.weight.grad, sum(each.double() for each in gradients) / len(gradients)


def layouts():
    """Each with the dimensions whose slices are large enough to have an error of their own."""
    for shape in (32, 64), (300, 37), (2000, 16), (16, 3000):
        yield torch.ones(shape), (0, 1)
    yield torch.ones(70, 90).t(), (0, 1)
    for memory_format in torch.contiguous_format, torch.channels_last:
        yield torch.ones(24, 20, 3, 3).contiguous(memory_format=memory_format), (0, 1, 2, 3)
    yield torch.ones(1, 50, 48), (1, 2)
    yield torch.ones(6, 40, 50), (0, 1, 2)


def compare_slices(rank):
    results = []
    for dtype, arguments in (torch.float32, {}), (torch.bfloat16, {"codec": "minmax"}), (torch.float16, {}):
        for sizes, dimensions in layouts():
            # In the first two dimensions at once: a large slice, a small one, and one of zeros.
            for dimension in dimensions[:2]:
                for index, size in (1, 30), (2, 0.1 if dtype == torch.float16 else 1e-4), (3, 0):
                    sizes.select(dimension, index).mul_(size)
            gradients = [
                (sizes * noise(sizes.shape, each)).to(dtype) for each in range(dist.get_world_size())
            ]
            gradients[0].select(dimensions[0], 4).zero_()  # on one rank only
            ours, exact = average(gradients, **arguments)
            assert not ours[sizes == 0].any(), (dtype, sizes.shape)
            relative = ((ours - exact) / sizes).nan_to_num().square() * len(gradients)
            if arguments:  # minmax has no rotation, and loses twice as much on such tails
                relative /= 2
            assert 0.003 < relative.mean() < 0.06, (dtype, sizes.shape)
            for dimension in dimensions:
                assert relative.movedim(dimension, 0).flatten(1).mean(1).max() < 0.5, (dtype, sizes.shape)
            results.append(ours.flatten().float())
    return torch.cat(results)


def test_every_slice_gets_noise_of_its_own_size_and_zeros_stay_zero():
    assert_identical(run_on_hosts(compare_slices, [2, 1]))


def reduce_extremes(rank):
    torch.set_flush_denormal(rank == 1)
    results = []
    for dtype, size in (
        (torch.float32, 1e-36),
        (torch.float32, 1e36),
        (torch.bfloat16, 1e30),
        (torch.float16, 1e4),
    ):
        ours, exact = average([(noise((40, 50), each) * size).to(dtype) for each in range(2)])
        assert squared_error(ours, exact) < 0.03, (dtype, size)
        results.append(ours.flatten().view(torch.uint8))  # a conversion would flush on one rank

    largest = torch.finfo(torch.float16).max * noise((40, 50), 0).sign().half()
    assert average([largest, largest])[0].isfinite().all()
    alone = torch.zeros(100_000, 2, dtype=torch.float16)  # one value has a column to itself
    alone[:, 0], alone[7, 1] = 1, 1
    assert squared_error(*average([alone, alone])) < 0.03

    for shape in (1, 2000), (2000, 1):
        sizes = 10 ** noise(shape, 2)
        ours, exact = average([sizes * noise(shape, each) for each in range(2)])
        assert squared_error(ours / sizes, exact / sizes) < 0.05

    for dtype in torch.float32, torch.float16:
        for spoiler in torch.inf, -torch.inf, torch.nan:
            gradients = [noise((64, 64), each).to(dtype) for each in range(2)]
            for gradient in gradients:
                gradient[5], gradient[:, 5] = 0, 0
            gradients[1][5, 5] = gradients[1][40, 9] = spoiler
            ours, exact = average(gradients)
            assert not ours[~exact.isfinite()].isfinite().any()
            spared = ours.isfinite()
            assert spared.sum() == 64 * 64 - 2 * 256 and squared_error(ours[spared], exact[spared]) < 0.03
    return torch.cat(results)


def test_huge_tiny_and_non_finite_gradients():
    assert_identical(run_ranks(reduce_extremes, 2))


def reduce_a_tied_embedding(rank):
    module = Layers()
    module.head.weight = module.embedding.weight
    with torch.no_grad():
        module.head.weight.mul_(0.3)
    exact, ours = DistributedDataParallel(copy.deepcopy(module)), DistributedDataParallel(module)
    register_hook(ours)
    words, targets = own_batches(rank)[0]
    for model in exact, ours:
        nn.functional.cross_entropy(model(words).flatten(0, 1), targets.flatten()).backward()
    rows = list(zip(module.head.weight.grad, exact.module.head.weight.grad, strict=True))
    assert max(row.norm() for _, row in rows) > 30 * min(row.norm() for _, row in rows)
    assert max(squared_error(*each) for each in rows) < 0.15


def test_the_rare_rows_of_a_tied_embedding_are_not_drowned():
    run_ranks(reduce_a_tied_embedding, 2)


class Regression(LightningModule):
    """One input is 100 times the others, one is always zero, and every other output hardly counts."""

    STEPS = 250

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(64, 32)

    def forward(self, step, rows=64):
        inputs = noise((rows, 64), step, dist.get_rank())
        inputs[:, 1] = 0
        targets = inputs @ noise((64, 32), -2) / 8 + 0.1 * noise((rows, 32), step, dist.get_rank(), 0)
        inputs[:, 0] *= 100
        return (self.layer(inputs) - targets).square()

    def training_step(self, step):
        return self.weighted(self(step))

    def weighted(self, errors):
        return errors[:, 0::2].mean() + 1e-4 * errors[:, 1::2].mean()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.STEPS)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def train_regression(way, **arguments):
    module = Regression()
    if way == "trainer":
        trainer = Trainer(strategy=CgxStrategy(**arguments), devices=2, max_epochs=1, **QUIET)
        trainer.fit(module, range(module.STEPS))
        return module
    (optimizer,), (schedule,) = module.configure_optimizers()
    if way == "fabric":
        runner = Fabric(accelerator="cpu", devices=2, strategy=fabric.CgxStrategy(**arguments))
        runner.launch()
        model, optimizer = runner.setup(module, optimizer)
    else:
        register_hook(model := DistributedDataParallel(module), **arguments)
    for step in range(module.STEPS):
        optimizer.zero_grad()
        loss = module.weighted(model(step))
        runner.backward(loss) if way == "fabric" else loss.backward()
        optimizer.step()
        schedule["scheduler"].step()
    return module


def compare_regressions(rank):
    warnings.filterwarnings("error", message=HURTS)
    modules = [train_regression(way) for way in ("trainer", "fabric", "hook")]
    exact = train_regression("hook", bits=32)(-3, rows=4096).mean()
    for module in modules:
        assert module(-3, rows=4096).mean() < 1.1 * exact
        assert torch.equal(module.layer.weight[:, 1], Regression().layer.weight[:, 1])


@pytest.mark.slow
def test_adam_reaches_the_exact_loss_under_the_trainer_fabric_and_the_hook():
    launch(compare_regressions, 2)


def errors_under(make_optimizer, loss_scale=1, **arguments):
    """Neither rows nor columns explain a chessboard. Returns the reported errors and the warnings."""
    chessboard = torch.tensor([[1, 1e-3], [1e-3, 1]]).repeat(20, 30)
    sparse = torch.ones(500, 8)
    module = nn.ModuleDict({"board": Given(chessboard), "even": Given(chessboard), "sparse": Given(sparse)})
    module.forward = lambda *gradients: sum(map(Given.forward, module.values(), gradients))
    model, optimizer = DistributedDataParallel(module), make_optimizer(module.parameters())
    compression = register_hook(model, **arguments)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(102):
            seeds = step, dist.get_rank()
            even, rare = (
                noise(chessboard.shape, *seeds),
                noise(sparse.shape, *seeds) * (noise((500, 1), *seeds) > 2.5),
            )
            optimizer.zero_grad()
            (model(even * chessboard, even, rare) * loss_scale).backward()
            for parameter in module.parameters():
                parameter.grad /= loss_scale
            optimizer.step()
    errors = [each["error"] for each in compression.stats()["parameters"].values()]
    return errors, [str(each.message) for each in caught if HURTS in str(each.message)]


def report_errors(rank):
    for optimizer, loss_scale in (adam, 1), (adam, 2.0**16), (torch.optim.RMSprop, 1):
        (board, even, sparse), (message,) = errors_under(optimizer, loss_scale, bits=4)
        assert board > 0.5 and even == pytest.approx(0.02, abs=0.012) and sparse < 0.1
        assert "for 'board.weight'. " in message and "layers={'board.weight': 32}" in message
    errors, messages = errors_under(torch.optim.SGD)
    assert max(errors) < 0.03 and not messages
    assert not errors_under(adam, layers={"board.weight": 32, "*": 1})[1]


def test_the_error_is_the_one_that_the_optimizer_feels_and_a_harmful_one_is_named_once():
    run_ranks(report_errors, 2)
