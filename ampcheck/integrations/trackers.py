"""Environment variables that stop a trial run from reporting to experiment trackers."""

from pathlib import Path

_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",  # The only one that comet_ml.Experiment() reads.
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "SWANLAB_MODE": "disabled",
}


def trackers_off(folder: Path) -> dict[str, str]:
    """Returns the environment variables that disable trackers, or send MLflow's logs to `folder`.

    Set them before the user's imports, because some libraries read them at import time.
    """
    return {**_TRACKERS_OFF, "MLFLOW_TRACKING_URI": f"sqlite:///{folder / 'mlflow.db'}"}
