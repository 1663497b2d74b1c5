"""Background jobs. A job runs in one worker, and its state is in the store, so any worker can report or stop it."""

import asyncio
import contextlib
import logging
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Literal

from pydantic import ValidationError

from layerserve.errors import CorruptDataError, GateError, LayerserveError, NotFoundError, OverloadedError, StorageError
from layerserve.serving.processes import executors
from layerserve.serving.repository.publisher import PublishResult
from layerserve.serving.settings import Settings
from layerserve.serving.storage.records import Job, StoredDocument
from layerserve.serving.storage.store import ModelStore
from layerserve.utils.formatting import format_repr

_logger = logging.getLogger(__name__)

_JOB_ID_PATTERN = re.compile(r"[0-9a-f]{24}")
_SAVE_INTERVAL_SECONDS = 0.25
_STOP_TIMEOUT_SECONDS = 10
_HEARTBEAT_TIMEOUT_SECONDS = 60
_MAX_RETAINED_JOBS = 1000
_MAX_LISTED_JOBS = 100

JobFunction = Callable[[Job], Awaitable[PublishResult]]


class _StoredJob(StoredDocument):
    owner: str  # the `owner_id` of the process that runs the job
    job: Job


class JobManager:
    def __init__(self, settings: Settings, store: ModelStore) -> None:
        self._max_jobs = settings.max_jobs
        self._backend = store.backend
        self._tasks: dict[str, asyncio.Task[None]] = {}
        # Jobs whose final state could not be stored, as on a full disk. Only this worker can report it.
        self._unsaved_jobs: dict[str, Job] = {}
        self._shutdown_event = asyncio.Event()

    def check_capacity(self) -> None:
        if len(self._tasks) >= self._max_jobs:
            raise OverloadedError(f"the limit of max_jobs={self._max_jobs} running jobs is reached; retry later")

    async def start_job(
        self, kind: Literal["fit", "load"], model: str, run_job: JobFunction, exit_stack: contextlib.ExitStack
    ) -> Job:
        """Start `run_job` in the background, and return the job, whose progress `run_job` updates.

        On success, the job takes over the resources in `exit_stack` and releases them when it ends.
        """
        job_id = f"{time.time_ns() // 1000:014x}{secrets.token_hex(5)}"  # sorts by creation time
        job = Job(id=job_id, kind=kind, model=model)
        await self._save_job(job)
        try:
            self.check_capacity()
        except OverloadedError:
            await executors.run_io_task(self._backend.remove_tree, f"jobs/{job_id}.json")
            raise
        self._tasks[job_id] = asyncio.create_task(self._supervise_job(job, run_job, exit_stack.pop_all()))
        return job

    async def get_job(self, job_id: str) -> Job:
        return await executors.run_io_task(self._read_job, job_id)

    async def list_jobs(self, model: str | None) -> list[Job]:
        """Return the newest jobs of `model`, or of all models if it is None."""

        def read_jobs() -> list[Job]:
            jobs: list[Job] = []
            for job_id in self._list_job_ids():
                with contextlib.suppress(NotFoundError, CorruptDataError):
                    job = self._read_job(job_id)
                    if model is None or job.model == model:
                        jobs.append(job)
                if len(jobs) == _MAX_LISTED_JOBS:
                    break
            return jobs

        return await executors.run_io_task(read_jobs)

    async def stop_job(self, job_id: str) -> Job:
        """Request a stop, and return the job once it has ended or _STOP_TIMEOUT_SECONDS have elapsed.

        The request is an object in the store, because the job may run on another machine.
        """
        job = await self.get_job(job_id)
        if job.state == "running":
            await executors.run_io_task(self._backend.write_object, f"jobs/{job_id}.stop", b"")
            deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
            while (job := await self.get_job(job_id)).state == "running" and time.monotonic() < deadline:
                await asyncio.sleep(_SAVE_INTERVAL_SECONDS / 5)
        return job

    def remove_old_jobs(self) -> None:
        """Remove the finished jobs beyond the newest _MAX_RETAINED_JOBS. Blocks."""
        for job_id in self._list_job_ids()[_MAX_RETAINED_JOBS:]:
            with contextlib.suppress(NotFoundError, CorruptDataError):
                if self._read_job(job_id).state != "running":
                    self._backend.remove_tree(f"jobs/{job_id}.stop")
                    self._backend.remove_tree(f"jobs/{job_id}.json")

    async def close(self) -> None:
        """Stop this worker's jobs, and wait until their final states are stored."""
        self._shutdown_event.set()
        await asyncio.gather(*self._tasks.values())

    async def _supervise_job(self, job: Job, run_job: JobFunction, exit_stack: contextlib.ExitStack) -> None:
        """Run the job, store its progress periodically, cancel it on request, and store its outcome."""
        task = asyncio.ensure_future(run_job(job))
        saved_state = job.model_dump_json()
        stop_reason = None
        with exit_stack, self._backend.keep_heartbeat():
            while True:
                await asyncio.wait([task], timeout=_SAVE_INTERVAL_SECONDS)
                if task.done():
                    break
                with contextlib.suppress(StorageError):
                    if self._shutdown_event.is_set():
                        stop_reason = "the server was shut down"
                    elif await executors.run_io_task(self._backend.read_object, f"jobs/{job.id}.stop") is not None:
                        stop_reason = "a client requested a stop"
                    elif (current_state := job.model_dump_json()) != saved_state:
                        await self._save_job(job)
                        saved_state = current_state
                if stop_reason:
                    task.cancel()
        _record_outcome(job, task, stop_reason)
        error_suffix = f": {job.error}" if job.error else ""
        _logger.info("%s job %s for %r %s%s", job.kind, job.id, job.model, job.state, error_suffix)
        try:
            await self._save_job(job)
        except StorageError as error:
            _logger.error("failed to store the final state of job %s: %s", job.id, error)
            self._unsaved_jobs[job.id] = job
        del self._tasks[job.id]

    async def _save_job(self, job: Job) -> None:
        content = _StoredJob(owner=self._backend.owner_id, job=job).model_dump_json().encode()
        await executors.run_io_task(self._backend.write_object, f"jobs/{job.id}.json", content)

    def _list_job_ids(self) -> list[str]:
        """Return the ids of the stored jobs, newest first."""
        names = (name.removesuffix(".json") for name in self._backend.list_children("jobs"))
        return sorted(filter(_JOB_ID_PATTERN.fullmatch, names), reverse=True)

    def _read_job(self, job_id: str) -> Job:
        """Return the stored job. A running job whose process has terminated is reported as failed."""
        stored = self._read_stored_job(job_id)
        if stored.job.state != "running":
            return stored.job
        if job_id in self._unsaved_jobs:
            return self._unsaved_jobs[job_id]
        if self._backend.is_owner_alive(stored.owner, _HEARTBEAT_TIMEOUT_SECONDS):
            return stored.job
        job = self._read_stored_job(job_id).job  # the process may have stored the final state just before it exited
        if job.state == "running":
            job.state = "failed"
            job.error = "the server that ran the job was killed or restarted; the serving version is unchanged"
        return job

    def _read_stored_job(self, job_id: str) -> _StoredJob:
        content = self._backend.read_object(f"jobs/{job_id}.json") if _JOB_ID_PATTERN.fullmatch(job_id) else None
        if content is None:
            raise NotFoundError(f"there is no job {format_repr(job_id)}")
        try:
            return _StoredJob.model_validate_json(content)
        except ValidationError:
            raise CorruptDataError(f"the stored record of job {job_id} is corrupt") from None


def _record_outcome(job: Job, task: asyncio.Future[PublishResult], stop_reason: str | None) -> None:
    """Set the final state of `job` from its finished `task`."""
    if task.cancelled():
        job.state = "stopped"
        job.error = f"{stop_reason}; no version was created, and the serving version is unchanged"
    elif (error := task.exception()) is None:
        result = task.result()
        job.state = "succeeded"
        job.version = result.version
        job.promoted = result.is_default
        job.signature_changes = result.signature_changes
        job.gate = result.gate
    elif isinstance(error, LayerserveError):
        job.state = "failed"
        job.error = str(error).encode(errors="backslashreplace").decode()  # lone surrogates cannot be serialized
        job.gate = error.report if isinstance(error, GateError) else None
    else:
        _logger.error("job %s failed unexpectedly", job.id, exc_info=error)
        job.state = "failed"
        job.error = "internal error; search the server log for the job id"
