"""Under mpirun: a mismatch in one group, and then a rank that freezes with a transfer under way."""

import os
import signal
import time

import torch
import torch.distributed as dist

import lightning_cgx

rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
dist.init_process_group("cgx", rank=rank, world_size=2)
group = dist.new_group()
lightning_cgx.all_reduce(torch.ones(4096), group=group)
try:
    lightning_cgx.all_reduce(torch.ones(4096), group=group, bits=2 + rank)
except dist.DistBackendError as error:
    os.write(1, f"{rank}: {error}\n".encode())

tensor = torch.ones(1 << 22)
lightning_cgx.all_reduce(tensor)
if rank == 0:
    time.sleep(0.5)
work = lightning_cgx.all_reduce(tensor, async_op=True)
if rank == 1:
    os.kill(os.getpid(), signal.SIGSTOP)
work.wait()
