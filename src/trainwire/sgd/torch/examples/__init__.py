"""`ray.util.sgd.torch.examples`, from which RaySGD's own first example imports its data."""
