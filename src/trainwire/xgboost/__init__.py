"""XGBoost training. Importing this imports XGBoost."""

from trainwire.xgboost._callback import RayTrainReportCallback, XGBoostCheckpoint
from trainwire.xgboost._trainer import XGBoostConfig, XGBoostTrainer

__all__ = ["RayTrainReportCallback", "XGBoostCheckpoint", "XGBoostConfig", "XGBoostTrainer"]
