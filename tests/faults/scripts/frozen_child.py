"""Starts its own second rank, which freezes."""

import os
import signal

from faults.fits import Model, make_trainer


def strike(*moment):
    if moment == ("forward", 1) and trainer.global_rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)


trainer = make_trainer()
trainer.fit(Model(strike))
