"""An FSDP2 job that knows nothing of trainwire, unless it is to use `Progress`. Its one argument is JSON."""

import json
import os
import signal
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard

GIVEN = json.loads(sys.argv[1])
WIDTH, BATCHES = GIVEN.get("width", 16), GIVEN.get("batches", 1)
dist.init_process_group("gloo")
torch.manual_seed(0)
with torch.device(GIVEN.get("device", "cpu")):
    model = nn.Sequential(*[nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(3)])
own = {"mesh": dist.init_device_mesh("cpu", (dist.get_world_size(),))} if GIVEN.get("own_mesh") else {}
for module in (*model, model):
    fully_shard(module, **own)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
if GIVEN.get("device") == "meta":
    model(torch.ones(1, WIDTH))
if "load" in GIVEN:
    dcp.load(model.state_dict(), checkpoint_id=GIVEN["load"])

steps = range(GIVEN.get("steps", 4))
if "progress" in GIVEN:
    from trainwire.torch import Progress

    steps = Progress(model=model, optimizer=optimizer, **GIVEN["progress"]).steps(len(steps))
for step in steps:
    if (step, dist.get_rank(), os.environ.get("TORCHELASTIC_RESTART_COUNT")) == (GIVEN.get("killed_at"), 1, "0"):
        os.kill(os.getpid(), signal.SIGKILL)
    torch.manual_seed(100 * step + dist.get_rank())
    for batch in range(BATCHES):
        model.set_requires_gradient_sync(batch == BATCHES - 1)
        (model(x := torch.randn(8, WIDTH)) - x.sin()).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
if "save" in GIVEN:
    dcp.save(model.state_dict(), checkpoint_id=GIVEN["save"])
weights = [weight.full_tensor().flatten()[:16].tolist() for weight in model.parameters()]
if dist.get_rank() == 0:
    mesh = list(model[0][0].weight.device_mesh.shape)
    print("RESULT", json.dumps({"mesh": mesh, "weights": weights}), flush=True)
dist.destroy_process_group()
