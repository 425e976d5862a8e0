"""Under slow-link: rank 0's host, which also serves the store, drops every packet.

Each kind of transfer is then in the middle of a message, which closing Gloo's connections does not end.
"""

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
rank, groups = dist.get_rank(), [dist.new_group() for _ in range(3)]
tensors = torch.ones(4, 3 << 21)
dist.barrier()
works = [
    lightning_cgx.all_reduce(tensors[0], async_op=True, bits=32),
    dist.broadcast(tensors[1], 0, groups[0], async_op=True),
    dist.reduce_scatter_tensor(torch.empty(1 << 21), tensors[2], group=groups[1], async_op=True),
    dist.irecv(tensors[3], 0, groups[2]) if rank else dist.isend(tensors[3], 1, groups[2]),
]
if rank == 0:
    time.sleep(0.3)
    subprocess.run(["nft", "-f", "-"], input=RULES, text=True, check=True)
for work in works:
    try:
        work.wait()
    except dist.DistBackendError as error:
        os.write(1, f"{rank}: {error}\n".encode())
dist.barrier()
