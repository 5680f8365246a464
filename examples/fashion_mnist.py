"""Trains a 784-512-512-10 network on Fashion-MNIST: on this machine, or on the Ray cluster in RAY_ADDRESS."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import fashion_data

import trainwire
from trainwire import Checkpoint, FailureConfig, RunConfig, ScalingConfig
from trainwire.torch import TorchTrainer, get_device, prepare_data_loader, prepare_model

PIXEL_MEAN, PIXEL_STD = 72.9, 90.0


def train(config: dict[str, Any]) -> None:
    # Imported here, so that the driver, which does not train, need not wait for it.
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    context = trainwire.get_context()
    data = {name: torch.tensor(array) for name, array in config["data"].items()}
    training_set = TensorDataset(data["train_images"], data["train_labels"].long())
    loader = prepare_data_loader(DataLoader(training_set, batch_size=64, shuffle=True))
    layers = [nn.Flatten(), nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)]
    network = nn.Sequential(*layers)

    first_epoch = 0
    if checkpoint := trainwire.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "model.pt"), map_location="cpu")
        network.load_state_dict(saved["weights"])
        first_epoch = saved["epoch"] + 1
    model = prepare_model(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    for epoch in range(first_epoch, config["epochs"]):
        if context.get_world_size() > 1:
            loader.sampler.set_epoch(epoch)
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model((images - PIXEL_MEAN) / PIXEL_STD), labels)
            loss.backward()
            optimizer.step()

        with torch.no_grad():
            scores = network((data["test_images"].to(get_device()) - PIXEL_MEAN) / PIXEL_STD)
        accuracy = (scores.argmax(dim=1).cpu() == data["test_labels"]).float().mean().item()
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if context.get_world_rank() == 0:
                print(f"epoch {epoch + 1}: loss {loss.item():.3f}, test accuracy {accuracy:.3f}")
                torch.save({"weights": network.state_dict(), "epoch": epoch}, Path(folder, "model.pt"))
                checkpoint = Checkpoint.from_directory(folder)
            trainwire.report({"epoch": epoch, "loss": loss, "accuracy": accuracy}, checkpoint=checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--gpu", action="store_true", help="give each worker a GPU")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--data", type=Path, help="a folder with the four IDX files (default: Debian's, or a download)")
    parser.add_argument("--name", help="the run's name; the same name again resumes it")
    parser.add_argument("--max-restarts", type=int, default=0, help="how often to go on after a failure")
    arguments = parser.parse_args()

    result = TorchTrainer(
        train,
        # The data is small enough to travel with the function, so the other hosts need no copy.
        train_loop_config={"data": fashion_data.load(arguments.data), "epochs": arguments.epochs},
        scaling_config=ScalingConfig(num_workers=arguments.workers, use_gpu=arguments.gpu),
        run_config=RunConfig(name=arguments.name, failure_config=FailureConfig(arguments.max_restarts)),
    ).fit()
    print(f"checkpoint={result.checkpoint.path} accuracy={result.metrics['accuracy']:.4f}")


if __name__ == "__main__":
    main()
