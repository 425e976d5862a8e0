"""Under torchrun: rank 1 is killed in the first attempt, and the second resumes from the checkpoint."""

import os
import signal

from lightning.pytorch.callbacks import ModelCheckpoint

from faults.fits import Model, make_trainer

is_first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
steps = []


def strike(moment, step):
    if moment == "forward":
        steps.append(step)
        if is_first_attempt and step == 3 and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)


trainer = make_trainer(ModelCheckpoint(".", every_n_train_steps=1, save_top_k=0, save_last=True))
trainer.fit(Model(strike), ckpt_path=None if is_first_attempt else "last.ckpt")
trainer.print(f"took steps {steps}")
