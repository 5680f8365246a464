"""Hugging Face libraries inside a TorchTrainer."""
