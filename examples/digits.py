"""Trains a small classifier on the handwritten digits that scikit-learn ships. It needs no download."""

import argparse

import trainwire
from trainwire.torch import TorchTrainer, get_device, prepare_data_loader, prepare_model


def train(config: dict[str, int]) -> None:
    import torch
    from sklearn.datasets import load_digits
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    held_out = torch.arange(len(labels)) % 5 == 0
    data = TensorDataset(images[~held_out], labels[~held_out])
    loader = prepare_data_loader(DataLoader(data, batch_size=32, shuffle=True))
    model = prepare_model(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    for epoch in range(config["epochs"]):
        if trainwire.get_context().get_world_size() > 1:
            loader.sampler.set_epoch(epoch)
        for batch, answers in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), answers).backward()
            optimizer.step()
        with torch.no_grad():
            guesses = model(images[held_out].to(get_device())).argmax(dim=1).cpu()
        trainwire.report({"epoch": epoch, "accuracy": (guesses == labels[held_out]).float().mean()})


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--workers", type=int, default=2)
scaling = trainwire.ScalingConfig(num_workers=parser.parse_args().workers)
result = TorchTrainer(train, train_loop_config={"epochs": 10}, scaling_config=scaling).fit()
print(f"accuracy={result.metrics['accuracy']:.3f}")
