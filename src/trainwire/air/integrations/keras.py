"""`ray.air.integrations.keras`. Importing this imports TensorFlow."""

from trainwire.tensorflow.keras import ReportCheckpointCallback

__all__ = ["ReportCheckpointCallback"]
