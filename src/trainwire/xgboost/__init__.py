"""XGBoost training. Importing this imports XGBoost."""

from trainwire.xgboost._trainer import RayTrainReportCallback, XGBoostCheckpoint, XGBoostConfig, XGBoostTrainer

__all__ = ["RayTrainReportCallback", "XGBoostCheckpoint", "XGBoostConfig", "XGBoostTrainer"]
