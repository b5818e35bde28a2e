"""Lightning's loggers, from the `logger` options."""

import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from netvlad.config import Config, instantiate
from netvlad.errors import InputError, check_choice, import_extra, only_a_warning

if TYPE_CHECKING:
    from pytorch_lightning.loggers import Logger

BUILT_IN = ("csv", "tensorboard", "wandb")


def create_logger(config: Config) -> "Logger":
    """The logger that `config["logger"]` names.

    For W&B, a new run's id is written into `config`, so that a resumed run continues it.
    """
    from pytorch_lightning.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger

    options, folder = dict(config["logger"]), config["output_dir"]
    if "_target_" in options:
        if options.get("name") in BUILT_IN:  # left over from the default logger
            del options["name"]
        logger = instantiate(options, "logger")
        if not isinstance(logger, Logger):
            raise InputError(f"logger._target_={options['_target_']} is no pytorch_lightning logger.")
        return logger
    name = options.pop("name", None)
    check_choice("logger", name, BUILT_IN)
    if name == "wandb":
        if not (config.get("resume") and config.get("run_id")):
            config["run_id"] = secrets.token_hex(4)
        options |= {"name": options.pop("run_name"), "id": options["id"] or config["run_id"]}
        return WandbLogger(save_dir=folder, config=config, **options)
    try:
        if name == "csv":
            return CSVLogger(folder, "logs", **options)
        import_extra("tensorboard", "tensorboard")
        options = {"version": 0, "default_hp_metric": False} | options  # a resumed run adds to the same curves
        return TensorBoardLogger(folder, "logs", **options)
    except TypeError as error:
        raise InputError(f"The options of logger={name} do not fit: {error}.") from error


def start_loggers(loggers: Iterable["Logger"], config: Config) -> Any:
    """Start the loggers before the work, so that a failed login costs none. Returns the W&B run, if there is one."""
    from pytorch_lightning.loggers import CSVLogger, WandbLogger

    wandb_run = None
    for logger in loggers:
        if isinstance(logger, WandbLogger):
            try:
                Path(str(logger.save_dir)).mkdir(parents=True, exist_ok=True)
                wandb_run = logger.experiment
            except Exception as error:  # W&B fails in any number of ways
                raise InputError(
                    f"Cannot start the W&B run: {error}\nRun wandb login, or set logger.offline=true or logger=csv."
                ) from error
        if not isinstance(logger, CSVLogger):  # beside which config.yaml says the same
            with only_a_warning("Logging"):
                logger.log_hyperparams(config)
    return wandb_run
