"""Callbacks: user code that runs between batches and epochs, and the progress bar."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from layerserve.errors import InputError
from layerserve.utils.formatting import escape_unprintable

Logs: TypeAlias = Mapping[str, Any]
Phase: TypeAlias = Literal["train", "test", "predict"]

_REDRAW_INTERVAL_SECONDS = 0.1


@dataclass(slots=True)
class Progress:
    """The progress of a call. A total is None while it is unknown, as during the first pass over a stream."""

    epoch: int = 0
    epochs: int = 1
    batch: int = 0  # the number of batches completed in this epoch
    batches: int | None = None
    samples: int = 0
    total_samples: int | None = None


class Callback:
    """The base class of callbacks, with Keras's hooks. They run in the calling thread; an exception ends the call.

    `logs` is a live view of the loss and metrics, computed on access. Copy it with `dict(logs)` to retain the values.
    """

    # If false, evaluate may run many batches together, and call the batch hooks once for all of them.
    every_batch = True
    progress = Progress()
    stop_requested = False

    def stop(self) -> None:
        """End the call after the current batch. This method is thread-safe."""
        self.stop_requested = True

    def on_train_begin(self, logs: Logs) -> None: ...
    def on_train_end(self, logs: Logs) -> None: ...
    def on_epoch_begin(self, epoch: int, logs: Logs) -> None: ...
    def on_epoch_end(self, epoch: int, logs: Logs) -> None: ...
    def on_train_batch_begin(self, batch: int, logs: Logs) -> None: ...
    def on_train_batch_end(self, batch: int, logs: Logs) -> None: ...
    def on_test_begin(self, logs: Logs) -> None: ...
    def on_test_end(self, logs: Logs) -> None: ...
    def on_test_batch_begin(self, batch: int, logs: Logs) -> None: ...
    def on_test_batch_end(self, batch: int, logs: Logs) -> None: ...
    def on_predict_begin(self, logs: Logs) -> None: ...
    def on_predict_end(self, logs: Logs) -> None: ...
    def on_predict_batch_begin(self, batch: int, logs: Logs) -> None: ...
    def on_predict_batch_end(self, batch: int, logs: Logs) -> None: ...


class CallbackList:
    """The callbacks of one call. As a context manager, it clears their stop requests on exit, so they are reusable."""

    def __init__(self, callbacks: Iterable[Callback], progress: Progress) -> None:
        self.callbacks = list(callbacks)
        self.progress = progress
        for callback in self.callbacks:
            if not isinstance(callback, Callback):
                raise InputError(f"callbacks: expected layerserve.Callback objects, got a {type(callback).__name__}")

    def __enter__(self) -> "CallbackList":
        for callback in self.callbacks:
            callback.progress = self.progress
        return self

    def __exit__(self, *_: object) -> None:
        for callback in self.callbacks:
            callback.stop_requested = False

    @property
    def stop_requested(self) -> bool:
        # This is read after every step: the first test avoids creating a generator when there are no callbacks.
        return bool(self.callbacks) and any(callback.stop_requested for callback in self.callbacks)

    def get_hooks(self, name: str) -> list[Callable[..., None]]:
        """Return the overrides of the hook `name`. A few empty calls would take longer than a small model's step."""
        return [getattr(callback, name) for callback in self.callbacks if _has_override(callback, name)]

    def call_hook(self, name: str, *arguments: Any) -> None:
        for hook in self.get_hooks(name):
            hook(*arguments)

    def has_per_batch_hooks(self, phase: Phase) -> bool:
        """Return whether a callback must be called for each individual batch of `phase`."""
        hook_names = (f"on_{phase}_batch_begin", f"on_{phase}_batch_end")
        return any(
            callback.every_batch and _has_override(callback, name) for callback in self.callbacks for name in hook_names
        )


def _has_override(callback: Callback, hook_name: str) -> bool:
    return getattr(getattr(callback, hook_name), "__func__", None) is not getattr(Callback, hook_name)


class ProgressBar(Callback):
    """The callback for `verbose=True`. It draws one line on standard error per epoch, evaluation or prediction."""

    every_batch = False

    def __init__(self) -> None:
        self._bar: Any = None
        self._is_training = False
        self._last_draw_time = 0.0

    def _open_bar(self, title: str) -> None:
        from tqdm import tqdm

        self._bar = tqdm(desc=title, total=self.progress.total_samples, unit=" rows", mininterval=0)

    def _draw_bar(self, logs: Logs) -> None:
        postfix = ", ".join(f"{name} {value:.4g}" for name, value in logs.items() if isinstance(value, float))
        self._bar.set_postfix_str(escape_unprintable(postfix), refresh=False)  # the names come from the model file
        self._bar.update(self.progress.samples - self._bar.n)
        self._last_draw_time = time.monotonic()

    def _update_bar(self, logs: Logs) -> None:
        if time.monotonic() - self._last_draw_time > _REDRAW_INTERVAL_SECONDS:
            self._draw_bar(logs)

    def _close_bar(self, logs: Logs) -> None:
        self._draw_bar(logs)
        self._bar.close()

    def on_epoch_begin(self, epoch: int, logs: Logs) -> None:
        self._is_training = True
        self._open_bar(f"epoch {epoch + 1}/{self.progress.epochs}")

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        self._update_bar(logs)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        self._is_training = False
        self._close_bar(logs)

    def on_test_begin(self, logs: Logs) -> None:
        if not self._is_training:
            self._open_bar("evaluate")

    def on_test_batch_end(self, batch: int, logs: Logs) -> None:
        if not self._is_training:
            self._update_bar(logs)

    def on_test_end(self, logs: Logs) -> None:
        if not self._is_training:
            self._close_bar(logs)

    def on_predict_begin(self, logs: Logs) -> None:
        self._open_bar("predict")

    def on_predict_batch_end(self, batch: int, logs: Logs) -> None:
        self._update_bar({})

    def on_predict_end(self, logs: Logs) -> None:
        self._close_bar({})
