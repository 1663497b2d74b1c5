"""Model, the public Python interface, and `load`."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, Self

from layerserve.data import Dataset
from layerserve.data.ranking import ClassRanker, ScoreType
from layerserve.data.validation import check_labels, validate_inputs
from layerserve.engine import NativeCall
from layerserve.errors import InputError
from layerserve.formats import LoadLimits, bind_weights, find_model_files, read_inline_model, read_model
from layerserve.formats.keras.export import write_keras, write_tfjs
from layerserve.formats.keras.training_config.objective import read_objective
from layerserve.formats.keras.training_config.optimizer import read_optimizer
from layerserve.formats.keras.training_config.settings import get_compile_settings, replace_compile_settings
from layerserve.formats.labels import check_labels_file
from layerserve.model import editing, summary
from layerserve.model.compiled_model import CompiledModel
from layerserve.model.definition import KerasDefinition
from layerserve.model.graph_definition import GraphDefinition
from layerserve.model.graph_signatures import (
    DEFAULT_SIGNATURE_NAME,
    GraphSignatures,
    SignatureInfo,
    list_declared_signatures,
    resolve_signature_name,
)
from layerserve.model.score_types import read_unbounded_score_type
from layerserve.model.signature import LayerOutputRef, ModelSignature
from layerserve.spec import Array, Config, ModelSpec, TensorSpec, Weight
from layerserve.training import Callback, Evaluation, History, Progress, ProgressBar
from layerserve.training.callbacks import CallbackList
from layerserve.training.data_adapter import (
    DataSignature,
    create_data_adapter,
    create_training_adapter,
    create_validation_adapter,
    resolve_batch_size,
)
from layerserve.training.evaluate import Evaluator
from layerserve.training.fit import FitLoop
from layerserve.training.metric_accumulator import MetricAccumulator
from layerserve.training.options import CompileOptions, EvaluateOptions, FitOptions, TrainOnBatchOptions
from layerserve.training.trainer import Trainer
from layerserve.utils.cache import BoundedDict
from layerserve.utils.formatting import format_repr

EVALUATOR_CACHE_SIZE = 4
_CACHE_ATTRIBUTES = ("_native_call", "_data_signature", "_evaluators", "_trainer")  # rebuilt after unpickling


class Model:
    """A model that can predict and evaluate, and, unless it is a TensorFlow graph, fit and be edited and saved.

    `predict` and `evaluate` are thread-safe. The other methods modify this object, as in Keras, by replacing its
    immutable CompiledModel: an earlier `copy`, and a call in progress, keep the previous weights. A call that raises
    leaves the model unchanged.

    A loss, metric or optimizer is specified as in JSON: by name, or as {"class_name": ..., "config": {...}}.
    """

    def __init__(
        self,
        spec: ModelSpec,
        *,
        threads: int | None = None,
        strict: bool = True,
        initialize: bool = False,
        seed: int = 0,
        signature_name: str | None = None,
        max_workspace: int | None = None,
        max_bytes: int = LoadLimits.max_bytes,
    ) -> None:
        """See `load`. `max_workspace` limits the bytes of one call's activations, and `max_bytes` of the weights."""
        self._thread_count = threads
        self._max_workspace_bytes = max_workspace
        self._max_weight_bytes = max_bytes
        self.missing_weights: list[str] = []
        self.extra_weights: list[str] = []
        self._signatures: GraphSignatures | None = None
        if spec.graph is not None:
            self._signatures = GraphSignatures(spec.graph, threads, max_workspace)
            network = replace(spec.network, weights=self._signatures.get_variables())
            self._set_compiled_model(replace(spec, network=network), self._signatures.compile_signature(signature_name))
            return
        resolve_signature_name(None, signature_name)
        binding = bind_weights(spec, strict=strict, initialize=initialize, seed=seed, max_bytes=max_bytes)
        self.missing_weights = binding.missing_weights
        self.extra_weights = binding.extra_weights
        self._set_definition(binding.spec, KerasDefinition.from_network(binding.spec.network))

    @classmethod
    def from_config(cls, config: Config, *, seed: int = 0, threads: int | None = None) -> Self:
        """Create a model with new weights from a topology such as {"class_name": "Sequential", "config": {...}}.

        `config` has Keras 3's semantics, unless its "keras_version" names another version.
        """
        spec = read_inline_model({"modelTopology": {"keras_version": "3"} | config})
        return cls(spec, initialize=True, seed=seed, threads=threads)

    def __copy__(self) -> Self:
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))
        return clone

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _CACHE_ATTRIBUTES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._set_compiled_model(self.spec, self.compiled)

    def _set_definition(self, spec: ModelSpec, definition: KerasDefinition) -> None:
        self._set_compiled_model(spec, CompiledModel(definition, self._thread_count, self._max_workspace_bytes))

    def _set_compiled_model(self, spec: ModelSpec, compiled: CompiledModel) -> None:
        self.compiled = compiled
        self._native_call: NativeCall = _reject_native_call
        self._set_metadata(spec)

    def _set_metadata(self, spec: ModelSpec) -> None:
        """Switch to a `spec` that has the current layers and weights."""
        self.spec = spec
        self.labels = self.signature.filter_compatible_labels(spec.labels)
        self.metadata = spec.metadata
        if isinstance(definition := self.compiled.definition, GraphDefinition) and definition.rescales_pixels:
            self.metadata = {"pixel_scaling": "0..255"} | spec.metadata
        input_specs = self.signature.any_batch_inputs
        self._data_signature = DataSignature(lambda x: validate_inputs(x, input_specs), self.outputs, self.labels)
        self._clear_training_caches()

    def _replace_weights(self, spec: ModelSpec) -> None:
        """Switch to a `spec` that has the current layers, and therefore the current signature."""
        self._set_definition(spec, KerasDefinition(spec.network, self.signature))

    def _apply_edit(self, spec: ModelSpec) -> None:
        """Validate an edited `spec` and switch to it. A missing weight stays listed until it is replaced or removed."""
        spec = bind_weights(spec, max_bytes=self._max_weight_bytes).spec
        definition = KerasDefinition.from_network(spec.network)
        unchanged_names = {name for name, _ in _list_layer_weights(self.spec) & _list_layer_weights(spec)}
        self.missing_weights = [name for name in self.missing_weights if name in unchanged_names]
        self._set_definition(spec, definition)

    def _clear_training_caches(self) -> None:
        self._evaluators: BoundedDict[str, Evaluator] = BoundedDict(EVALUATOR_CACHE_SIZE)
        self._trainer: Trainer | None = None  # for `train_on_batch`

    @property
    def signature(self) -> ModelSignature:
        return self.compiled.signature

    @property
    def inputs(self) -> list[TensorSpec]:
        return self.compiled.signature.inputs

    @property
    def outputs(self) -> list[TensorSpec]:
        return self.compiled.signature.outputs

    @property
    def states(self) -> list[TensorSpec]:
        return self.compiled.signature.states

    @property
    def nbytes(self) -> int:
        return self.compiled.nbytes + (self._signatures.count_other_bytes(self.compiled) if self._signatures else 0)

    @property
    def signature_name(self) -> str:
        """The name of the signature that `inputs`, `outputs` and `predict` belong to."""
        definition = self.compiled.definition
        return definition.program.name if isinstance(definition, GraphDefinition) else DEFAULT_SIGNATURE_NAME

    def list_signatures(self) -> dict[str, SignatureInfo]:
        """Return the inputs and outputs of each signature, the default one first. Only a SavedModel has several."""
        signatures = list_declared_signatures(self.spec.graph) if self.spec.graph else {}
        declared = signatures.get(self.signature_name, SignatureInfo([], []))
        return signatures | {self.signature_name: declared._replace(inputs=self.inputs, outputs=self.outputs)}

    def select_signature(self, signature_name: str | None) -> Self:
        """Return this model with the signature `signature_name`, or the default one. The weights are shared.

        Raises InputError for an unknown name, and UnsupportedError if that signature cannot be served.
        """
        if resolve_signature_name(self.spec.graph, signature_name) == self.signature_name or not self._signatures:
            return self
        clone = copy.copy(self)
        clone._set_compiled_model(self.spec, self._signatures.compile_signature(signature_name))
        return clone

    def copy(self) -> Self:
        """Return a model that can be fitted or edited without affecting this one. No weights are copied."""
        clone = copy.copy(self)
        clone._clear_training_caches()
        return clone

    def copy_with_metadata(self, spec: ModelSpec) -> Self:
        """Return a copy with the labels and metadata of `spec`. It shares this model's CompiledModel."""
        clone = copy.copy(self)
        clone._set_metadata(replace(self.spec, labels=spec.labels, metadata=spec.metadata))
        return clone

    # Prediction

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        *,
        outputs: str | Sequence[str] | None = None,
        state: Mapping[str, Any] | None = None,
        return_state: bool = False,
        callbacks: Iterable[Callback] = (),
        verbose: bool = False,
    ) -> Any:
        """Return an array for one output, and a list of arrays for several.

        `x` is an array, a list with one array per input, or a dict by input name. `outputs` names layers to return
        instead of the model's outputs. `batch_size` affects the result only if the model's rows interact; as in Keras,
        it is 32 by default. A stateful RNN starts from `state`, or from zeros, and with `return_state` the result is
        (outputs, final state).
        """
        is_default_call = (
            batch_size is None and outputs is None and state is None and not (return_state or callbacks or verbose)
        )
        # Any further Python code before this call would be a large part of the time of a small model.
        if is_default_call and (output := self._native_call(x)) is not None:
            return output
        compiled = self.compiled
        inputs = compiled.validate_inputs(x)
        if is_default_call and inputs[0] is x:
            self._native_call = compiled.get_native_call(x) or _reject_native_call
        output_names = None if outputs is None else (outputs,) if isinstance(outputs, str) else tuple(outputs)
        if callbacks or verbose:
            with _create_callback_list(callbacks, verbose) as callback_list:
                callback_list.progress.total_samples = len(inputs[0])
                results, state = compiled.run_batches(
                    inputs,
                    output_names,
                    batch_size,
                    state,
                    return_state=return_state,
                    observer=_CallbackObserver(callback_list),
                )
                callback_list.call_hook("on_predict_end", {})
        else:
            results, state = compiled.run_batches(inputs, output_names, batch_size, state, return_state=return_state)
        result = results[0] if len(results) == 1 else results
        return (result, state) if return_state else result

    def warm(self) -> None:
        """Plan one row, and compile the kernels for any row count, so that no prediction waits for that."""
        self.compiled.warm_up()

    def create_ranker(self, k: int | None, output_names: Sequence[str] | None = None) -> ClassRanker | None:
        """Return the ranker of the top `k` classes of `output_names`, or of the model's outputs. None without `k`."""
        if k is None:
            return None
        score_types = [self._get_score_type(ref) for ref in self.signature.select_outputs(output_names or None)]
        return ClassRanker(k, self.labels, output_names or self.signature.output_names, score_types)

    def _get_score_type(self, ref: int | LayerOutputRef) -> ScoreType:
        score_type = self.signature.single_score_types.get(ref, "classes")
        if score_type != "logit" or not isinstance(ref, int):
            return score_type
        output_names = list(self.signature.output_names)
        return read_unbounded_score_type(self.spec, output_names, ref, has_two_labels=len(self.labels or ()) == 2)

    # Summary

    def describe(self) -> Config:
        """Return the summary as JSON values: inputs, outputs, layers and parameter counts."""
        return summary.describe_model(self.spec, self.compiled.definition)

    def summary_text(self, line_length: int | None = None, positions: Sequence[float] | None = None) -> str:
        """Return the summary as Keras's table. `positions` are the right edges of the columns."""
        return summary.format_summary_table(self.spec, self.compiled.definition, line_length, positions)

    def summary(self, line_length: int | None = None, positions: Sequence[float] | None = None) -> None:
        """Print `summary_text`."""
        print(self.summary_text(line_length, positions))

    # Training

    @property
    def compile_settings(self) -> Config:
        """The current loss, metrics and optimizer, from the model file or from `compile`."""
        return get_compile_settings(self.spec)

    def compile(
        self,
        optimizer: Any = None,
        loss: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        loss_weights: Any = None,
    ) -> None:
        """Replace the settings that are not None. A new `optimizer` starts with no state.

        For several outputs, the other settings are one value for all, a list, or a dict by output name. Only
        `weighted_metrics` use the sample weights. Raises InputError for a setting that is invalid or unsupported.
        """
        settings = CompileOptions(
            optimizer=optimizer,
            loss=loss,
            metrics=metrics,
            weighted_metrics=weighted_metrics,
            loss_weights=loss_weights,
        ).get_compile_settings()
        spec = replace_compile_settings(self.spec, settings)
        if settings.keys() - {"optimizer"}:
            read_objective(spec, self.outputs)
        if optimizer is not None:
            read_optimizer(spec).build_optimizer()
        self.spec = spec
        self._clear_training_caches()

    def evaluate(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        batch_size: int | None = None,
        *,
        steps: int | None = None,
        loss: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        loss_weights: Any = None,
        confusion_matrix: bool = EvaluateOptions.confusion_matrix,
        callbacks: Iterable[Callback] = (),
        verbose: bool = False,
    ) -> Evaluation:
        """Return the loss and metrics, under the names that the model's framework reports.

        Args:
            x, y, sample_weight: Arrays, or lists or dicts of arrays. `y` can hold class labels. Alternatively, `x` is
                an iterable of (inputs, targets) or (inputs, targets, sample_weight) of any row counts, which is read in
                constant memory.
            batch_size: Rows per batch. By default, the model's fixed batch size, or 32.
            steps: The maximum number of batches.
            loss, metrics, weighted_metrics, loss_weights: As for `compile`, but only for this call.
            confusion_matrix: Set `confusion` in the result, with the confusion matrix and per-class metrics.
            callbacks: Objects of class Callback.
            verbose: Show a progress bar on standard error.
        """
        options = EvaluateOptions(
            batch_size=batch_size,
            steps=steps,
            loss=loss,
            metrics=metrics,
            weighted_metrics=weighted_metrics,
            loss_weights=loss_weights,
            confusion_matrix=confusion_matrix,
        )
        evaluator = self._get_evaluator(options.get_compile_settings())
        batch_size = resolve_batch_size(options.batch_size, self.inputs)
        data = create_data_adapter(self._data_signature, evaluator.objective, x, y, sample_weight)
        if options.steps is not None:
            data = data.slice_rows(0, options.steps * batch_size)
        with _create_callback_list(callbacks, verbose) as callback_list:
            progress = callback_list.progress
            if data.row_count is not None:
                progress.total_samples = data.row_count
                progress.batches = -(-data.row_count // batch_size)
            accumulator = evaluator.evaluate_data(data, batch_size, callback_list, progress, options.confusion_matrix)
        evaluation = Evaluation(accumulator)
        evaluation.samples = progress.samples
        if options.confusion_matrix:
            evaluation.confusion = accumulator.build_confusion_reports(self.labels)
        return evaluation

    def _get_evaluator(self, overrides: Config) -> Evaluator:
        """Return the evaluator for the compile settings with `overrides`, from the cache if possible."""
        evaluators = self._evaluators
        spec = replace_compile_settings(self.spec, overrides)
        key = repr(spec.training_config) if overrides else ""
        evaluator = evaluators.get(key)
        if evaluator is None:
            objective = read_objective(spec, self.outputs)
            definition = self.compiled.definition
            network = definition if isinstance(definition, GraphDefinition) else spec.network
            evaluator = Evaluator(network, objective, self.compiled.engine, self.compiled.resolve_dynamic_sizes)
            evaluators[key] = evaluator
        return evaluator

    def fit(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        batch_size: int | None = None,
        *,
        epochs: int = FitOptions.epochs,
        steps_per_epoch: int | None = None,
        shuffle: bool = FitOptions.shuffle,
        seed: int = FitOptions.seed,
        validation_data: Any = None,
        validation_split: float = FitOptions.validation_split,
        class_weight: Any = None,
        early_stopping: int | Config | None = None,
        optimizer: Any = None,
        loss: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        loss_weights: Any = None,
        callbacks: Iterable[Callback] = (),
        verbose: bool = False,
    ) -> History:
        """Train the model, and return the loss and metrics of each epoch.

        Args:
            x, y, sample_weight, batch_size, callbacks, verbose: As for `evaluate`. A stream is iterated once per epoch.
            epochs: The number of passes over the data.
            steps_per_epoch: The maximum number of batches per epoch.
            shuffle: Shuffle the rows in each epoch.
            seed: The seed for shuffling and dropout.
            validation_data: (x, y), (x, y, sample_weight) or a stream, to evaluate after each epoch.
            validation_split: The fraction of the rows, taken from the end, to use if there is no `validation_data`.
            class_weight: A dict from class id or label to a factor for the sample weights.
            early_stopping: The patience in epochs, or a dict with the arguments of Keras's EarlyStopping.
            optimizer, loss, metrics, weighted_metrics, loss_weights: As for `compile`. The model retains them.

        Raises:
            DivergedError: The loss or a weight became NaN or infinite. As for any exception, the model is unchanged.
        """
        options = FitOptions(
            batch_size=batch_size,
            epochs=epochs,
            steps_per_epoch=steps_per_epoch,
            shuffle=shuffle,
            seed=seed,
            validation_split=validation_split,
            class_weight=class_weight,
            early_stopping=early_stopping,
            optimizer=optimizer,
            loss=loss,
            metrics=metrics,
            weighted_metrics=weighted_metrics,
            loss_weights=loss_weights,
        )
        run_fit = self.prepare_fit(
            x, y, sample_weight, options=options, validation_data=validation_data, callbacks=callbacks, verbose=verbose
        )
        return run_fit()

    def prepare_fit(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        options: FitOptions,
        validation_data: Any = None,
        callbacks: Iterable[Callback] = (),
        verbose: bool = False,
    ) -> Callable[[], History]:
        """Validate the arguments of a fit without training, and return a function that runs it."""
        editing.require_keras_model(self.spec, "fit")
        spec = x.apply_dataset_metadata(self.spec) if isinstance(x, Dataset) else self.spec
        spec = replace_compile_settings(spec, options.get_compile_settings())
        objective = read_objective(spec, self.outputs)
        if isinstance(x, Dataset) and isinstance(validation_data, Dataset):
            validation_data = validation_data.copy_with_model(self.copy_with_metadata(spec))  # for x's feature names
        if validation_data is not None:
            validation_data = create_validation_adapter(self._data_signature, objective, validation_data)
        loop = FitLoop(
            spec=spec,
            objective=objective,
            create_engine=self.compiled.create_engine,
            resolve_dynamic_sizes=self.compiled.resolve_dynamic_sizes,
            data=create_training_adapter(self._data_signature, objective, x, y, sample_weight, options.class_weight),
            validation_data=validation_data,
            options=options,
            callbacks=_create_callback_list(callbacks, verbose),
        )

        def run_fit() -> History:
            trained_spec, history = loop.run_epochs()
            self._replace_weights(trained_spec)
            return history

        return run_fit

    def train_on_batch(
        self,
        x: Any,
        y: Any,
        sample_weight: Any = None,
        class_weight: Any = None,
        *,
        seed: int = TrainOnBatchOptions.seed,
    ) -> dict[str, Any]:
        """Run one step on all rows, with arguments as for `fit`. As in Keras, return the loss and metrics before it."""
        editing.require_keras_model(self.spec, "train_on_batch")
        options = TrainOnBatchOptions(class_weight=class_weight, seed=seed)
        if self._trainer is None:
            objective = read_objective(self.spec, self.outputs)
            engine = self.compiled.create_engine()
            self._trainer = Trainer(self.spec, objective, engine, self.compiled.resolve_dynamic_sizes)
        trainer = self._trainer
        data = create_training_adapter(self._data_signature, trainer.objective, x, y, sample_weight, class_weight)
        if data.in_memory_batch is None:
            raise InputError("train_on_batch: expected arrays as x and y, got a stream; use fit for a stream")
        accumulator = MetricAccumulator()
        trainer.reset_states()
        trainer.run_step(data.in_memory_batch.arrays, options.seed, accumulator, check_weights=True)
        self._replace_weights(trainer.build_spec(trainer.get_weights()))
        self._trainer = trainer  # that call cleared it, but its compiled steps and buffers are valid for the next step
        return dict(accumulator)

    # Editing

    def add(self, layer: Config, *, seed: int = 0) -> None:
        """Append `layer`, such as {"class_name": "Dense", "config": {"units": 3}}. `seed` initializes its weights."""
        self._apply_edit(editing.add_layer(self.spec, layer, seed=seed, max_bytes=self._max_weight_bytes))

    def pop(self) -> None:
        """Remove the last layer."""
        self._apply_edit(editing.pop_layer(self.spec))

    def cut(self, name: str) -> None:
        """Remove every layer after the layer `name`."""
        self._apply_edit(editing.cut_at_layer(self.spec, name))

    def freeze(self, names: Sequence[str] | None = None) -> None:
        """Exclude the layers in `names`, or all layers, from training."""
        self._apply_edit(editing.freeze_layers(self.spec, names))

    def unfreeze(self, names: Sequence[str] | None = None) -> None:
        """Include the layers in `names`, or all layers, in training."""
        self._apply_edit(editing.unfreeze_layers(self.spec, names))

    def set_labels(self, labels: Sequence[str] | None) -> None:
        """Set the class names, in class order. Targets may then be these names, and `save` stores them."""
        if labels is not None:
            check_labels(labels, self.outputs)
        self._set_metadata(replace(self.spec, labels=None if labels is None else list(labels)))

    @property
    def weight_names(self) -> list[str]:
        return list(editing.get_named_weights(self.spec))

    def get_weights(self) -> list[Array]:
        """Return copies of the weights, in the order of `weight_names`."""
        return editing.get_weights(self.spec)

    def set_weights(self, arrays: Sequence[Any] | Mapping[str, Any]) -> None:
        """Replace all weights from a list in the order of `weight_names`, or some weights from a dict by name."""
        self._apply_edit(editing.set_weights(self.spec, arrays))

    def get_config(self) -> Config:
        """Return the topology, in the form that `from_config` takes."""
        return editing.get_config(self.spec)

    # Export

    def export(self, target: Literal["keras", "tfjs"]) -> dict[str, bytes]:
        """Return the model's files by name. Raises UnsupportedError for a layer that `target` cannot represent."""
        if target not in ("keras", "tfjs"):
            raise InputError(f'target: expected the format "keras" or "tfjs", got {format_repr(target)}')
        editing.require_keras_model(self.spec, "export")
        write_files = write_keras if target == "keras" else write_tfjs
        return write_files(self.spec, self.outputs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.keras` file, or tfjs files if `path` is a directory or ends in `model.json`.

        Raises InputError if the directory has a labels.txt with other labels, which would replace them on load.
        """
        path = Path(path)
        check_labels_file(path, self.labels)
        if path.suffix.lower() == ".keras":
            (content,) = self.export("keras").values()
            _write_files(path.parent, {path.name: content})
        elif path.name == "model.json":  # under other names, two models in one directory would share their shards
            _write_files(path.parent, self.export("tfjs"))
        elif path.is_dir() or not path.suffix[1:2].isalpha():
            self.save(path / "model.json")
        else:
            raise InputError(f"expected a path ending in .keras or model.json, or a directory, got {path.name!r}")


class _CallbackObserver:
    """Calls the predict hooks of a CallbackList for the batches of `CompiledModel.run_batches`."""

    def __init__(self, callback_list: CallbackList) -> None:
        self._callback_list = callback_list

    def on_batch_begin(self, batch_index: int, batch_count: int) -> None:
        if batch_index == 0:
            self._callback_list.progress.batches = batch_count
            self._callback_list.call_hook("on_predict_begin", {})
        self._callback_list.call_hook("on_predict_batch_begin", batch_index, {})

    def on_batch_end(self, batch_index: int, completed_row_count: int, outputs: list[Array]) -> bool:
        self._callback_list.progress.batch = batch_index + 1
        self._callback_list.progress.samples = completed_row_count
        self._callback_list.call_hook("on_predict_batch_end", batch_index, {"outputs": outputs})
        return self._callback_list.stop_requested


def _create_callback_list(callbacks: Iterable[Callback], verbose: bool) -> CallbackList:
    return CallbackList([*callbacks, ProgressBar()] if verbose else callbacks, Progress())


def _reject_native_call(x: Any) -> None:
    """The NativeCall of a model that has not predicted an array yet: it accepts no input."""


def _list_layer_weights(spec: ModelSpec) -> set[tuple[str, Weight]]:
    """Return every weight with its name in the format of `missing_weights`."""
    layers = spec.network.iter_layers()
    return {(f"{layer.name}/{name}", weight) for layer in layers for name, weight in layer.weights.items()}


def _write_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write all `files` before replacing any, so that a full disk cannot destroy the model in `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".saving-", dir=directory) as staging_directory:
        for name, content in files.items():
            Path(staging_directory, name).write_bytes(content)
        for name in files:
            Path(staging_directory, name).replace(directory / name)


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    strict: bool = True,
    initialize: bool = False,
    seed: int = 0,
    signature_name: str | None = None,
) -> Model:
    """Load a model from a file or a directory.

    `threads` defaults to the number of cores available to the process. `strict=False` tolerates missing and extra
    weights. `initialize=True` accepts a topology without weights, and initializes them with `seed`.
    `signature_name` selects another signature of a SavedModel than the default one.
    """
    spec = read_model(find_model_files(Path(path)))
    return Model(spec, threads=threads, strict=strict, initialize=initialize, seed=seed, signature_name=signature_name)
