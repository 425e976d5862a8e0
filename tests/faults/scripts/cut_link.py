"""Under slow-link: rank 0's host, which also serves the store, drops every packet in mid-transfer."""

import os
import subprocess
import time

import torch
import torch.distributed as dist

import lightning_cgx

RULES = """table inet cut {
  chain in { type filter hook input priority 0; iifname eth0 drop; }
  chain out { type filter hook postrouting priority 0; oifname eth0 drop; }
}"""

dist.init_process_group("cgx")
dist.barrier()
work = lightning_cgx.all_reduce(torch.ones(1 << 22), async_op=True, bits=32)
if dist.get_rank() == 0:
    time.sleep(0.3)
    subprocess.run(["nft", "-f", "-"], input=RULES, text=True, check=True)
try:
    work.wait()
    while True:
        dist.barrier()
except dist.DistBackendError as error:
    os.write(1, f"{dist.get_rank()}: {error}\n".encode())
    raise
