"""Extends the launchers with which Lightning starts a job's processes itself."""

import atexit
import functools
import subprocess
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from lightning_cgx._backend import variables
from lightning_cgx._launch import roll_call
from lightning_cgx._launch.children import await_children
from lightning_cgx._launch.environment import Environment
from lightning_cgx._lightning.hints import Trainer

if TYPE_CHECKING:
    from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher, _SubprocessScriptLauncher

    class _Base(_SubprocessScriptLauncher, _MultiProcessingLauncher):  # type: ignore[misc]
        """One of these, of any flavour, follows ours in the list of bases."""

else:
    _Base = object


class _LauncherExtension(_Base):
    """For both of Lightning's launchers: the one that runs the script again, and the one that spawns."""

    time_for_children: timedelta
    spares_survivors: bool
    unwatched: Sequence[subprocess.Popen[bytes]] = ()

    def _call_children_scripts(self) -> None:
        if isinstance(self.cluster_environment, Environment):
            self.cluster_environment._begin_self_launch()
        super()._call_children_scripts()
        atexit.register(await_children, self.procs, self.time_for_children)
        if self.spares_survivors:  # Lightning kills all within seconds of the death of one of its `procs`
            self.unwatched, self.procs = self.procs, []

    def kill(self, signum: int) -> None:
        super().kill(signum)
        for child in self.unwatched:
            child.send_signal(signum)

    @property
    def is_interactive_compatible(self) -> bool:
        # Lightning turns down the launcher that runs the script again, even where it has nobody to start.
        environment = getattr(self, "cluster_environment", None)
        is_idle = environment and (self.num_processes == 1 or environment.creates_processes_externally)
        return bool(is_idle) or super().is_interactive_compatible

    def launch(self, function: Callable[..., object], *args: object, **kwargs: Any) -> object:
        """Takes back the run's variables at its end."""
        # Lightning's launchers set these. Fabric's work may follow `launch`, and its loader workers need the
        # number of threads.
        names = [] if hasattr(self, "cluster_environment") else ["MASTER_PORT"]
        names += ["WORLD_SIZE", "OMP_NUM_THREADS"] if kwargs.get("trainer") else []
        with variables.restored(names), roll_call.job.run:
            return super().launch(function, *args, **kwargs)

    def get_extra_results(self, trainer: Trainer) -> dict[str, object]:  # type: ignore[override]
        return {**super().get_extra_results(trainer), "cgx_stats": trainer.strategy.stats()}

    def update_main_process_results(self, trainer: Trainer, extra: dict[str, Any]) -> None:  # type: ignore[override]
        trainer.strategy._spawned_stats = extra["cgx_stats"]
        super().update_main_process_results(trainer, extra)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        # pickle cannot find a class that was made at run time.
        return _blank_launcher, type(self).__bases__[1:], super().__reduce_ex__(2)[2]


@functools.cache
def extended(launcher_class: type) -> type:
    return type(launcher_class.__name__, (_LauncherExtension, launcher_class), {})


def _blank_launcher(launcher_class: type) -> object:
    return object.__new__(extended(launcher_class))
