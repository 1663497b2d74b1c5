"""Fit jobs. Each runs in a separate low-priority process, so that serving does not wait for its CPU time or its GIL."""

import asyncio
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from layerserve import data
from layerserve.errors import LayerserveError
from layerserve.model import Model
from layerserve.serving.processes import executors
from layerserve.serving.processes.fork_server import ChildDiedError, ChildProcess, ForkServer
from layerserve.serving.repository.publisher import Publisher, PublishResult
from layerserve.serving.settings import Settings
from layerserve.serving.storage.records import Job, JobProgress
from layerserve.spec import ModelSpec
from layerserve.training import Callback, History
from layerserve.training.options import FitOptions

# This gives a fit about 10% of a core that serving also uses. At niceness 19, a busy server would never finish a fit.
_NICENESS = 10
_REPORT_INTERVAL_SECONDS = 0.1
_MEMORY_TIMEOUT_SECONDS = 120  # long enough to outlast a burst of large requests

# Sends a message from the training process to the server.
_MessageSender: TypeAlias = Callable[[Any], None]


@dataclass(frozen=True)
class DatasetFile:
    """An uploaded file of labeled data."""

    path: Path
    format: data.DataFormat
    read_options: data.ReadOptions

    def open_dataset(self, model: Model) -> data.Dataset:
        return data.Dataset(self.path, self.format, model, self.read_options, labelled=True)


# A tuple (x, y, sample_weight), or a file.
FitData: TypeAlias = tuple[Any, ...] | DatasetFile


@dataclass(frozen=True)
class FitJobSpec:
    """The arguments of `Model.fit`, in a form that can be sent to the training process."""

    training_data: FitData
    validation_data: FitData | None
    options: FitOptions

    def prepare_fit(self, model: Model, *callbacks: Callback) -> Callable[[], History]:
        """Validate the arguments, and return a function that trains `model`."""
        if isinstance(self.training_data, DatasetFile):
            arguments: tuple[Any, ...] = (self.training_data.open_dataset(model),)
        else:
            arguments = self.training_data
        validation_data: Any = self.validation_data
        if isinstance(validation_data, DatasetFile):
            validation_data = validation_data.open_dataset(model)
        return model.prepare_fit(*arguments, options=self.options, validation_data=validation_data, callbacks=callbacks)

    def check_compatibility(self, model: Model) -> None:
        """Raise the errors that can be detected without training: in options, arrays, or the first rows of a file."""
        self.prepare_fit(model.copy())
        if isinstance(self.training_data, DatasetFile):
            dataset = self.training_data.open_dataset(model)
            next(iter(dataset))
            model = model.copy_with_metadata(dataset.apply_dataset_metadata(model.spec))
        if isinstance(self.validation_data, DatasetFile):
            next(iter(self.validation_data.open_dataset(model)))


class FitJobRunner:
    """Starts a training process for each fit job, and publishes its result."""

    def __init__(self, settings: Settings, thread_count: int, publisher: Publisher) -> None:
        self.fork_server = ForkServer(__name__, *settings.plugins)
        self._model_options = {"threads": thread_count, "max_workspace": settings.max_workspace_bytes}
        self._publisher = publisher
        self._monitor_executor = executors.AsyncExecutor("fit", settings.max_jobs)

    async def run_job(
        self, job: Job, *, model_spec: ModelSpec, job_spec: FitJobSpec, promote: bool, is_copy: bool
    ) -> PublishResult:
        """Train `model_spec`, update the progress and history of `job`, and publish the result as `job.model`.

        `is_copy` is true if `job.model` is not the model that `model_spec` comes from. Cancellation kills the process.
        """
        process: ChildProcess | None = None
        is_cancelled = False

        def monitor_process() -> ModelSpec | None:
            nonlocal process
            with (
                self.fork_server.run_child(_train_model, model_spec, job_spec, self._model_options) as child,
                child.count_memory("training", _MEMORY_TIMEOUT_SECONDS),
            ):
                process = child
                if is_cancelled:  # before `process` was set, so it has not been killed
                    return None
                for message in child:
                    if isinstance(message, ModelSpec):
                        return message
                    job.progress, epoch_logs = message
                    for logs in epoch_logs:
                        job.history = {name: [*job.history.get(name, []), value] for name, value in logs.items()}
            return None

        try:
            trained_spec = await self._monitor_executor(monitor_process)
        except ChildDiedError as error:
            raise LayerserveError(f"training ended because {error}; the serving version is unchanged") from None
        except asyncio.CancelledError:
            is_cancelled = True
            if process is not None:
                process.kill()
            raise
        assert trained_spec
        if not is_copy:
            await self._publisher.check_not_deleted(job.model)
        return await self._publisher.publish_spec(job.model, trained_spec, "fit", promote=promote)


class _ProgressReporter(Callback):
    """Sends the progress and the logs of completed epochs to the server, at most once per _REPORT_INTERVAL_SECONDS."""

    every_batch = False

    def __init__(self, send_message: _MessageSender) -> None:
        super().__init__()
        self._send_message = send_message
        self._pending_logs: list[dict[str, Any]] = []
        self._last_report_time = 0.0

    def on_train_batch_end(self, batch: int, logs: Mapping[str, Any]) -> None:
        if time.monotonic() - self._last_report_time > _REPORT_INTERVAL_SECONDS:
            self.send_report()

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any]) -> None:
        self._pending_logs.append(dict(logs))
        self.on_train_batch_end(self.progress.batch, logs)

    def send_report(self) -> None:
        progress = self.progress
        job_progress = JobProgress(
            epoch=progress.epoch + 1, epochs=progress.epochs, batch=progress.batch, batches=progress.batches
        )
        self._send_message((job_progress, self._pending_logs))
        self._pending_logs = []
        self._last_report_time = time.monotonic()


def _train_model(
    send_message: _MessageSender, model_spec: ModelSpec, job_spec: FitJobSpec, model_options: dict[str, Any]
) -> None:
    """Run a fit in the training process. The last message is the trained ModelSpec."""
    os.nice(_NICENESS)
    model = Model(model_spec, **model_options)
    reporter = _ProgressReporter(send_message)
    run_fit = job_spec.prepare_fit(model, reporter)
    try:
        run_fit()
    finally:
        reporter.send_report()  # also after a divergence, where the history shows how the loss grew
    send_message(model.spec)
