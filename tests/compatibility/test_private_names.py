"""What CgxStrategy does with a Lightning that has changed, and that one folder holds all that could."""

import ast
import copy
import importlib
import inspect
import pickle
import pkgutil
import re
import runpy
from pathlib import Path

import pytest
from torch.nn.parallel import DistributedDataParallel

from faults.fits import Model, make_trainer
from lightning_cgx import CgxStrategy
from lightning_cgx._lightning import private
from lightning_cgx._lightning.private import names as listed
from support.ranks import run_ranks

FLAVOURS = {
    "lightning.pytorch": ("lightning_cgx._pytorch", listed.TRAINER_NAMES),
    "pytorch_lightning": ("lightning_cgx.pytorch_lightning", listed.TRAINER_NAMES),
    "lightning.fabric": ("lightning_cgx.fabric", listed.FABRIC_NAMES),
}
PRIVATE = Path(private.__file__).parent
SHIM = PRIVATE.parents[2]
SHIM_FILES = [
    path for each in ("cgx_utils", "lightning_cgx", "torch_cgx") for path in (SHIM / each).rglob("*.py")
]


def rename(monkeypatch, owner, name):
    """As a release would: where a class or its bases define the name, and wherever their methods use it."""
    for each in getattr(owner, "__mro__", [owner]):  # or a module
        if name in vars(each):
            monkeypatch.delattr(each, name)
        members = (getattr(member, "fget", member) for _, member in inspect.getmembers(each))
        for method in filter(inspect.isfunction, members):
            code = inspect.unwrap(method).__code__
            if name in code.co_names:
                names = tuple(f"{used}_renamed" if used == name else used for used in code.co_names)
                monkeypatch.setattr(inspect.unwrap(method), "__code__", code.replace(co_names=names))


@pytest.mark.parametrize("package", FLAVOURS)
def test_a_lightning_that_lacks_a_name_is_refused_with_its_version_and_the_fix(package):
    module, names = FLAVOURS[package]
    strategy_class = importlib.import_module(module).CgxStrategy
    root = importlib.import_module(package.partition(".")[0])
    for path in (f"{package}.{name}" for name in listed.names_in(root.__version__, names)):
        parent_path, class_name, name = path.removesuffix("()").rsplit(".", 2)
        parent = pkgutil.resolve_name(parent_path)
        message = f"{re.escape(path)}.* {root.__name__} {root.__version__} does not have.*pip install"
        with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match=message):
            rename(patch, getattr(parent, class_name), name)
            strategy_class()
        if inspect.ismodule(getattr(parent, class_name)):  # which would only be imported again
            continue
        with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match=message):
            patch.delattr(parent, class_name)
            strategy_class()
    strategy_class()


@pytest.mark.parametrize("package", FLAVOURS)
def test_each_flavour_checks_the_version_of_its_own_package(package, monkeypatch):
    def import_anew():
        runpy.run_path(importlib.util.find_spec(FLAVOURS[package][0]).origin)

    own = package.partition(".")[0]
    (other,) = {"lightning", "pytorch_lightning"} - {own}
    monkeypatch.setattr(f"{other}.__version__", "2.3.3")
    import_anew()
    monkeypatch.setattr(f"{own}.__version__", "2.3.3")
    with pytest.raises(ImportError, match=rf"this is 2\.3\.3.*pip install '{own.replace('_', '-')}>=2\.4'"):
        import_anew()


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def names_in(path):
    """Returns the private names that a file defines, and those that it uses or imports from Lightning."""
    defined, used = set(), set()
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                defined.add(name)
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                defined.add(name)
            case ast.Attribute(attr=name) if not ast.unparse(node).startswith(("torch.", "dist.")):
                used.add(name)
            case ast.Constant(value=str(name)):
                used.add(name)
            case ast.ImportFrom() | ast.Import() if imports_lightning(ast.unparse(node)):
                used.update(re.findall(r"\w+", ast.unparse(node)))
    return set(filter(is_private, defined)), set(filter(is_private, used))


def imports_lightning(text):
    return re.search(r"^\s*(from|import) (pytorch_)?lightning(?!_cgx)", text, re.MULTILINE) is not None


def names_of(base):
    """Returns the private names that a class of Lightning's has or uses."""
    sources = [inspect.getsource(each) for each in base.__mro__ if "lightning" in each.__module__]
    return set(re.findall(r"(?:self\.|def )(_[a-z]\w*)", "".join(sources)))


def test_only_one_folder_has_private_names_of_lightning_and_it_checks_them_all():
    checked = {word for _, names in FLAVOURS.values() for name in names for word in re.findall(r"\w+", name)}
    checked |= {
        word for name in listed.RESCUE_NAMES + listed.REGROUPING_NAMES for word in re.findall(r"\w+", name)
    }
    ours = set().union(*(names_in(path)[0] for path in SHIM_FILES)) - checked
    adapters = {*PRIVATE.parent.rglob("*.py")}
    adapters |= {path for path in SHIM_FILES if imports_lightning(path.read_text())}
    for path in adapters:
        assert names_in(path)[1] - ours <= (checked if path.parent == PRIVATE else set()), path

    # To define a name that the base class has is to override or overwrite it.
    for module, _ in FLAVOURS.values():
        for name in "CgxStrategy", "CgxEnvironment":
            our_class = getattr(importlib.import_module(module), name)
            for part in (each for each in our_class.__mro__ if each.__module__.startswith("lightning_cgx")):
                path = Path(inspect.getfile(part))
                shared = names_in(path)[0] & names_of(our_class.__bases__[-1])
                assert shared <= (checked if path.parent == PRIVATE else set()), path


class WrapsByItself(CgxStrategy):
    def configure_ddp(self):
        self.model = DistributedDataParallel(self.model)


def fit_without_the_hook(rank):
    trainer = make_trainer(strategy=WrapsByItself())
    with pytest.raises(RuntimeError, match=r"did not get CgxStrategy's hook.*call super\(\)"):
        trainer.fit(Model(lambda *_: None))
    assert trainer.global_step == 0


def test_a_fit_whose_model_did_not_get_the_hook_stops_before_its_first_step():
    run_ranks(fit_without_the_hook, 2, backend=None)


@pytest.mark.parametrize("start_method", ["popen", "spawn"])
def test_a_trainer_can_be_pickled_and_copied_with_its_launcher(start_method):
    trainer = make_trainer(strategy=CgxStrategy(layers={"nothing.*": 8}, start_method=start_method))
    for clone in pickle.loads(pickle.dumps(trainer)), copy.deepcopy(trainer):
        assert type(clone.strategy.launcher) is type(trainer.strategy.launcher)
        assert vars(clone.strategy.launcher).keys() == vars(trainer.strategy.launcher).keys()
        assert clone.strategy.stats()["steps"] == 0


def test_an_untested_release_draws_one_warning_and_a_feature_checks_only_its_own_names(monkeypatch):
    monkeypatch.setattr("lightning.__version__", "2.99.0")
    rename(monkeypatch, pkgutil.resolve_name("lightning.pytorch.plugins.Precision"), "_after_closure")
    with pytest.warns(UserWarning, match=r"tested with lightning up to .* this is 2\.99\.0") as caught:
        CgxStrategy(), CgxStrategy()
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match="_after_closure"):
        CgxStrategy(rescue_dir="rescue")
