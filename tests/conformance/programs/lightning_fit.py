"""Lightning on three workers, two on one host and one on another, which share no disk."""

import json
import os
import re
import socket
import tempfile
from pathlib import Path

import trainwire
from trainwire.torch import TorchTrainer


def loop():
    import lightning.pytorch as pl
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    from trainwire.lightning import RayDDPStrategy, RayLightningEnvironment, RayTrainReportCallback, prepare_trainer

    class Line(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.rows = torch.nn.Linear(1, 1), []

        def training_step(self, batch):
            rows, x = batch
            self.rows += rows.tolist()
            loss = (self.layer(x) - (2 * x + 5)).square().mean()
            self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.3)

    class Sharded(RayDDPStrategy):
        """Saves as FSDP and DeepSpeed do, which need GPUs: each rank writes under the path that rank 0 gives."""

        def save_checkpoint(self, checkpoint, filepath, storage_options=None):
            folder = Path(self.broadcast(filepath))
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(checkpoint, folder / f"shard{self.global_rank}")

    def make(epochs, **options):
        options = {"strategy": RayDDPStrategy(), "plugins": [RayLightningEnvironment()], **options}
        quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "logger": False}
        return prepare_trainer(pl.Trainer(max_epochs=epochs, accelerator="auto", devices="auto", **quiet, **options))

    def refusal(**options):
        try:
            make(1, **options)
        except RuntimeError as error:
            return str(error)

    loader = DataLoader(TensorDataset(torch.arange(30), torch.linspace(-1, 1, 30).unsqueeze(1)), batch_size=2)
    first, resumed = Line(), Line()
    make(4, callbacks=[RayTrainReportCallback(checkpoint_frequency=2)]).fit(first, loader)
    with trainwire.get_checkpoint().as_directory() as folder:
        callback = RayTrainReportCallback(trainwire.CheckpointUploadMode.ASYNC)
        make(5, callbacks=[callback], strategy=Sharded()).fit(resumed, loader, ckpt_path=f"{folder}/checkpoint.ckpt")
    trainwire.get_all_reported_checkpoints()
    torch.distributed.barrier()
    seen = {
        "host": socket.gethostname(),
        "rows": first.rows[:10],
        "line": [weights.item() for weights in resumed.parameters()],
        "refusals": [refusal(strategy="ddp"), refusal(plugins=[])],
        "litter": re.findall("trainwire-(?:lightning|saved)-", str(os.listdir(tempfile.gettempdir()))),
    }
    ranks = [None] * 3
    torch.distributed.all_gather_object(ranks, seen)
    return ranks


scaling = trainwire.ScalingConfig(num_workers=3)
result = TorchTrainer(loop, scaling_config=scaling, run_config=trainwire.RunConfig(storage_path="runs")).fit()
checkpoints = [
    [metrics, sorted(str(path.relative_to(saved.path)) for path in Path(saved.path).rglob("*") if path.is_file())]
    for saved, metrics in result.best_checkpoints
]
Path("result.json").write_text(json.dumps({"ranks": result.return_value, "checkpoints": checkpoints}))
