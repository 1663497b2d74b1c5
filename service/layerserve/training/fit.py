"""The fit loop: epochs, validation, early stopping and callbacks."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from layerserve.engine import Engine
from layerserve.errors import DivergedError, InputError
from layerserve.layers import get_input_specs
from layerserve.objectives.objective import Objective
from layerserve.spec import Array, ModelSpec, Weight
from layerserve.training.callbacks import CallbackList, Progress
from layerserve.training.data_adapter import DataAdapter, resolve_batch_size
from layerserve.training.early_stopping import EarlyStopping
from layerserve.training.evaluate import CachedPrefix, Evaluator
from layerserve.training.feature_cache import FeatureCacheBuilder, build_prefix_graph
from layerserve.training.forward_pass import DynamicSizeFunction
from layerserve.training.metric_accumulator import MetricAccumulator
from layerserve.training.options import FitOptions
from layerserve.training.results import History
from layerserve.training.trainer import Trainer


class FitLoop:
    """One call of fit. The constructor validates everything that does not require training; no model is modified."""

    def __init__(
        self,
        *,
        spec: ModelSpec,
        objective: Objective,
        create_engine: Callable[[], Engine],
        resolve_dynamic_sizes: DynamicSizeFunction | None,
        data: DataAdapter,
        validation_data: DataAdapter | None,
        options: FitOptions,
        callbacks: CallbackList,
    ) -> None:
        self._spec = spec
        self._objective = objective
        self._create_engine = create_engine
        self._resolve_dynamic_sizes = resolve_dynamic_sizes
        self._data = data
        self._validation_data = validation_data
        self._options = options
        self._callbacks = callbacks
        self._batch_size = resolve_batch_size(options.batch_size, get_input_specs(spec.network))
        self._early_stopping: EarlyStopping | None = None
        if options.early_stopping is not None:
            has_validation = validation_data is not None or options.validation_split > 0
            self._early_stopping = EarlyStopping(options.early_stopping, objective, has_validation)
        self._trainer = Trainer(spec, objective, create_engine(), resolve_dynamic_sizes, is_in_place=True)
        self._first_evaluator: Evaluator | None = None
        self._validation_prefix: CachedPrefix | None = None
        self._unread_batches: Iterator[list[Array]] = iter(())  # the rest of the current pass over the data
        self._check_reiterable()
        if self._data.in_memory_batch is not None:
            self._split_validation_data()
            if self._validation_data:
                self._validate_first_batch(self._validation_data)
            self._validate_first_batch(self._data)

    @property
    def _needs_validation_split(self) -> bool:
        return self._validation_data is None and self._options.validation_split > 0

    def _check_reiterable(self) -> None:
        if self._options.epochs == 1 and not self._needs_validation_split:
            return
        if not self._data.is_reiterable or (self._validation_data and not self._validation_data.is_reiterable):
            raise InputError(
                "an iterator can be read only once, but epochs > 1 and validation_split require several passes: "
                "pass an iterable"
            )

    def _validate_first_batch(self, data: DataAdapter) -> None:
        """Check the shapes of in-memory `data`, and that the metric that early stopping monitors exists."""
        if data.in_memory_batch is None:
            return
        names = self._trainer.validate_batch_shapes(data.in_memory_batch.select_rows(slice(self._batch_size)).arrays)
        if self._early_stopping:
            validation_names = [f"val_{name}" for name in names] if self._validation_data else []
            self._early_stopping.check_monitor([*names, *validation_names])

    def _split_validation_data(self) -> None:
        """Apply `validation_split`. As in Keras, the validation rows are the last ones, before any shuffling."""
        if not self._needs_validation_split:
            return
        row_count = self._data.count_rows()
        training_row_count = int(row_count * (1 - self._options.validation_split))
        if not 0 < training_row_count < row_count:
            raise InputError(
                f"validation_split: {self._options.validation_split} of {row_count} rows leaves "
                "the training set or the validation set empty"
            )
        self._validation_data = self._data.slice_rows(training_row_count, row_count)
        self._data = self._data.slice_rows(0, training_row_count)

    def run_epochs(self) -> tuple[ModelSpec, History]:
        """Train, and return the spec with the trained weights and optimizer state, and the history."""
        with self._callbacks as callbacks:
            self._split_validation_data()
            if self._data.in_memory_batch is not None and self._options.epochs > 1:
                batch = self._trainer.enable_lazy_feature_cache(self._data.in_memory_batch, self._batch_size)
                self._data = DataAdapter.from_batch(batch)
            self._initialize_progress()
            history = History()
            logs: dict[str, Any] = {}
            best_weights: dict[Weight, Array] | None = None
            callbacks.call_hook("on_train_begin", {})
            for epoch in range(self._options.epochs):
                if callbacks.stop_requested or history.stopped_early:
                    break
                logs = self._run_epoch(epoch)
                for name, value in logs.items():
                    history.setdefault(name, []).append(value)
                if self._early_stopping and not callbacks.stop_requested:
                    is_best_epoch = self._early_stopping.record_epoch(epoch, logs)
                    if is_best_epoch and self._early_stopping.restore_best_weights:
                        best_weights = self._trainer.copy_weights()
                    history.stopped_early = self._early_stopping.should_stop
                callbacks.call_hook("on_epoch_end", epoch, logs)
            history.stopped = callbacks.stop_requested
            spec = self._trainer.build_spec(best_weights or self._trainer.get_weights())
            callbacks.call_hook("on_train_end", logs)
            return spec, history

    def _initialize_progress(self) -> None:
        progress = self._callbacks.progress
        progress.epochs = self._options.epochs
        progress.batches = self._options.steps_per_epoch
        row_count = self._data.row_count
        if row_count is not None:
            if self._options.steps_per_epoch is not None:
                row_count = min(row_count, self._options.steps_per_epoch * self._batch_size)
            progress.total_samples = row_count
            progress.batches = -(-row_count // self._batch_size)

    def _run_epoch(self, epoch: int) -> dict[str, Any]:
        """Train for one epoch, evaluate the validation data, and return the logs."""
        callbacks = self._callbacks
        progress = callbacks.progress
        progress.epoch = epoch
        progress.batch = 0
        progress.samples = 0
        callbacks.call_hook("on_epoch_begin", epoch, {})
        should_cache_features = epoch == 0 and self._options.epochs > 1
        is_deterministic_stream = self._data.is_deterministic and self._data.in_memory_batch is None
        if should_cache_features and is_deterministic_stream and self._options.steps_per_epoch is None:
            self._trainer.start_feature_collection()
        metrics = MetricAccumulator()
        if not self._run_steps(metrics):
            return dict(metrics)
        if epoch == 0 or self._options.steps_per_epoch is None:  # the last epoch of a pass may be shorter than the next
            progress.batches = progress.batch
            progress.total_samples = progress.samples
        if indexed_batch := self._trainer.finish_feature_collection():
            self._data = DataAdapter.from_batch(indexed_batch)
        if self._validation_data is None:
            return dict(metrics)
        if should_cache_features and self._validation_data.is_deterministic and self._trainer.prefix_weights:
            self._cache_validation_features(self._validation_data)
        return dict(metrics) | self._evaluate_validation_data(self._validation_data)

    def _run_steps(self, metrics: MetricAccumulator) -> bool:
        """Run the steps of the current epoch. Return False if a callback requested a stop."""
        callbacks = self._callbacks
        progress = callbacks.progress
        begin_hooks = callbacks.get_hooks("on_train_batch_begin")
        end_hooks = callbacks.get_hooks("on_train_batch_end")
        seed = self._options.seed
        for arrays in itertools.islice(self._resume_batches(), self._options.steps_per_epoch):
            for hook in begin_hooks:
                hook(progress.batch, metrics)
            try:
                self._trainer.run_step(arrays, seed, metrics)
            except DivergedError as error:
                raise DivergedError(
                    f"training failed in epoch {progress.epoch + 1}, batch {progress.batch + 1}: {error}"
                ) from None
            progress.batch += 1
            progress.samples += len(arrays[0])
            for hook in end_hooks:
                hook(progress.batch - 1, metrics)
            if callbacks.stop_requested:
                return False
        return True

    def _resume_batches(self) -> Iterator[list[Array]]:
        """Return the batches that `steps_per_epoch` left unread or, if there are none, those of a new pass.

        As in Keras 3, an epoch continues where the previous one ended, so that every row is eventually trained on.
        """
        if (next_batch := next(self._unread_batches, None)) is not None:
            return itertools.chain([next_batch], self._unread_batches)
        # The iteration count is part of the seed, so that a second fit does not repeat the row order of the first.
        seed_sequence = [self._options.seed, self._trainer.iterations]
        shuffle_rng = np.random.default_rng(seed_sequence) if self._options.shuffle else None
        self._unread_batches = self._data.iter_training_batches(self._batch_size, shuffle_rng)
        return self._unread_batches

    def _cache_validation_features(self, data: DataAdapter) -> None:
        """Run the frozen prefix on `data` once and, if the features can be cached, use them as validation data."""
        frozen_weights = self._trainer.prefix_weights
        build_graph = partial(build_prefix_graph, self._spec.network, frozen_weights, training=False)
        builder = FeatureCacheBuilder(self._create_engine().create_runner(build_graph))
        for batch in data.iter_blocks(self._batch_size, lambda _: self._batch_size):
            features = builder.add_batch(batch)
            if not features or not builder.is_cacheable or self._callbacks.stop_requested:
                return
        if dataset := builder.build_dataset():
            self._validation_prefix = CachedPrefix(frozen_weights, dataset.feature_cache)
            self._validation_data = DataAdapter.from_batch(dataset.indexed_batch)

    def _evaluate_validation_data(self, data: DataAdapter) -> dict[str, Any]:
        """Evaluate the current weights. They have their own engine, which runs as fast as predict and can be freed."""
        evaluator = Evaluator(
            self._spec.replace_weights(self._trainer.get_weights()).network,
            self._objective,
            self._create_engine(),
            self._resolve_dynamic_sizes,
            template=self._first_evaluator,
            cached_prefix=self._validation_prefix,
        )
        if self._first_evaluator is None:
            self._first_evaluator = evaluator
        metrics = evaluator.evaluate_data(data, self._batch_size, self._callbacks, Progress(), confusion_matrix=False)
        if self._callbacks.stop_requested:
            return {}
        return {f"val_{name}": value for name, value in metrics.items()}
