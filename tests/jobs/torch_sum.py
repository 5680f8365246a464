"""A script written for torchrun. With `--connect` it calls trainwire itself."""

import sys

import torch
import torch.distributed as dist

if "--connect" in sys.argv:
    import trainwire

    trainwire.connect()

dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total, group=dist.new_group(backend="gloo"))
print(f"SUM {total.item()} of {dist.get_world_size()}", flush=True)
dist.destroy_process_group()
