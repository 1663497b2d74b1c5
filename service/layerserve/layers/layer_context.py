"""Layer: the context of one layer call, with its config, weights, masks and training mode."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import numpy as np

from layerserve import graph as g
from layerserve.config_reader import ConfigReader
from layerserve.errors import LayerserveError, LimitError, ModelError, ShapeError, UnsupportedError
from layerserve.graph import Value
from layerserve.layers.framework_ops.dtypes import NORMALIZATION_CLASSES, accepts_float64
from layerserve.layers.initializers import create_initial_values
from layerserve.layers.lowered_model import ConfigRef, LoweredModel, MaskedValue, WeightSpec
from layerserve.layers.registry import LayerDefinition, get_layer_definition
from layerserve.spec import Array, Config, DType, LayerSpec, Weight
from layerserve.utils.nest import flatten_structure, map_structure

Cached = TypeVar("Cached")

# One call can split a tensor into thousands, so the limit on layer calls does not bound the size of the graph.
MAX_VALUES = 200_000
MAX_RANK = 16
MAX_ELEMENTS = 2**56
# Config keys that any layer may have, and that its function need not read.
METADATA_KEYS = ("dtype", "batch_shape", "seed", "autocast", "dynamic", "sparse", "ragged", "rng_type", "drops_mask")
WEIGHT_OPTION_SUFFIXES = ("_initializer", "_regularizer", "_constraint")
# Exceptions that a layer function raises for a config value or an argument that no framework writes.
_INVALID_CONFIG_ERRORS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)

# The keys are weak references, so that a cached vocabulary is freed with its model.
_caches_by_layer: WeakKeyDictionary[LayerSpec, dict[str, Any]] = WeakKeyDictionary()


class Layer(ConfigReader):
    """The first argument of a layer function. It gives access to the config, weights and masks of one call."""

    def __init__(self, spec: LayerSpec, lowered: LoweredModel, parent: Layer | None = None) -> None:
        super().__init__(spec.config, f'layer "{spec.name}" ({spec.class_name})')
        self.spec = spec
        self.lowered = lowered
        self.path: tuple[str, ...] = (*parent.path, spec.name) if parent else ()
        self.training: bool = parent.training if parent else lowered.training
        self.is_frozen: bool = not spec.trainable or (parent is not None and parent.is_frozen)
        # The call's `mask` argument, or else the mask of the first input. `mask_of` returns those of other inputs.
        self.mask: Value | None = None
        self.has_explicit_mask = False
        self._masks: dict[Value, Value | None] = {}
        self._output_masks: dict[Value, Value | None] = {}
        self._rounded_values: dict[Value, Value] = parent._rounded_values if parent else {}
        # A sublayer created by `inner` stores its weights, under a name prefix, in the layer that the file lists.
        self._weight_owner = spec
        self._name_prefix = ""

    def weight(
        self,
        name: str,
        shape: Sequence[int],
        *,
        initializer: str | Config = "glorot_uniform",
        trainable: bool = True,
        is_saved: bool = True,
        dtype: DType = "float32",
        option_prefix: str | None = None,
        transform_initial: Callable[[Array], Array] = np.asarray,
    ) -> Value:
        """Return the weight `name`. Raises ShapeError if the stored array does not have `shape`.

        The config keys `<option_prefix>_initializer`, `_regularizer` and `_constraint` apply to it; `option_prefix`
        defaults to `name`. If the file has no array for it, `transform_initial` is applied to the initializer's
        values. `is_saved` is false for a weight that model files never contain, such as a LoRA factor.
        """
        shape = tuple(shape)
        option_prefix = option_prefix or name
        full_name = self._name_prefix + name
        lowered = self.lowered
        if lowered.weight_specs is not None:
            options = ConfigReader(self.config, self.error_context)

            def initialize_weight(seed: int) -> Array:
                key = f"{option_prefix}_initializer"
                return transform_initial(create_initial_values(options, key, initializer, shape, seed))

            weight_specs = lowered.weight_specs.setdefault(self._weight_owner, {})
            weight_specs.setdefault(full_name, WeightSpec(shape, dtype, trainable, is_saved, initialize_weight))
            stored_shape = weight_specs[full_name].shape
            value = g.placeholder(shape, dtype)
        else:
            weight = self._weight_owner.weights.get(full_name)
            if weight is None:
                self.raise_error(f'weight "{full_name}" is missing')
            if weight not in lowered.parameters:
                self._register_parameter(weight, option_prefix, dtype)
            stored_shape = weight.array.shape
            value = lowered.updates.get(weight, lowered.parameters[weight])
        if stored_shape != shape:
            raise ShapeError(f'weight "{full_name}" has shape {list(stored_shape)}, but the input needs {list(shape)}')
        return value

    def _register_parameter(self, weight: Weight, option_prefix: str, dtype: DType) -> None:
        self.lowered.parameters[weight] = g.parameter(weight, dtype if dtype == "float64" else None)
        if self.config.get(key := f"{option_prefix}_regularizer"):
            self.lowered.weight_regularizers[weight] = self._create_config_ref(key)
        if self.config.get(key := f"{option_prefix}_constraint"):
            self.lowered.constraints[weight] = self._create_config_ref(key)

    def _create_config_ref(self, key: str) -> ConfigRef:
        return ConfigRef(ConfigReader(self.config, self.error_context), key)

    def update_weight(self, name: str, value: Value) -> None:
        """Set the value that weight `name` has after this training step. Later calls of the layer read `value`."""
        if not self.lowered.training:
            return
        weight = self._weight_owner.weights[self._name_prefix + name]
        value = g.stop_gradient(value)
        if weight.trainable:
            # The added term is zero. It passes the gradient at the new value to the parameter.
            parameter = self.lowered.parameters[weight]
            value = value + (parameter - g.stop_gradient(parameter))
        self.lowered.updates[weight] = value

    def get_cached(self, key: str, factory: Callable[[], Cached]) -> Cached:
        """Return `factory()`, computed once per layer and `key`. It must not depend on the input shapes."""
        cache = _caches_by_layer.setdefault(self._weight_owner, {})
        full_key = self._name_prefix + key
        if full_key not in cache:
            cache[full_key] = factory()
        return cast(Cached, cache[full_key])

    def add_dynamic_dimension(self, compute_size: Callable[[Array], int], x: Value) -> int:
        """Declare a size that depends on the data of `x`, such as the maximum token count in a batch.

        The model is lowered again for each result of `compute_size`. Returns that result, or a trial size if it is
        not yet known.
        """
        lowered = self.lowered
        index = len(lowered.dynamic_dimensions)
        lowered.dynamic_dimensions.append((compute_size, x))
        return lowered.dynamic_sizes[index] if index < len(lowered.dynamic_sizes) else lowered.trial_size

    def mask_of(self, x: Value) -> Value | None:
        """Return the mask of `x`, or None."""
        return self._masks.get(x)

    def masked(self, y: Value, mask: Value | None) -> Value:
        """Attach `mask` to the output `y`, and return `y`."""
        self._masks[y] = self._output_masks[y] = mask
        return y

    def build_positions(self, count: int) -> Value:
        """Return the floats 0 to `count` - 1. No array is allocated until the graph is planned."""
        return g.cumulative_reduce(g.full((count,), 1.0), "sum", 0) - 1.0

    def uniform(self, shape: Sequence[int]) -> Value:
        """Return uniform random numbers in [0, 1), which differ on every training step."""
        self.lowered.random_stream_count += 1
        return g.random_uniform(shape, self.lowered.seed, self.lowered.random_stream_count)

    def normal(self, shape: Sequence[int]) -> Value:
        """Return standard normal random numbers, which differ on every training step."""
        radius = g.sqrt(-2.0 * g.log(1.0 - self.uniform(shape)))
        return radius * g.elementwise("cos", self.uniform(shape) * (2 * math.pi))

    def get_child_spec(self, key: str) -> LayerSpec:
        """Return the wrapped layer that the config holds in `key`. Raises ModelError if there is none."""
        if key not in self.spec.children:
            self.raise_error(f"the config has no {key}")
        return self.spec.children[key]

    def create_sublayer(self, spec: LayerSpec) -> Layer:
        """Return the context of the nested layer `spec`."""
        return Layer(spec, self.lowered, self)

    def call_sublayer(self, spec: LayerSpec, *args: Any, **kwargs: Any) -> Any:
        """Apply the nested layer `spec` to Values, and propagate their masks."""
        return self._call_with_masks(self.create_sublayer(spec), args, kwargs)

    def inner(self, attribute: str, class_name: str, config: Config, *args: Any, **kwargs: Any) -> Any:
        """Apply a sublayer that the Keras class creates itself and stores in `attribute`."""
        sublayer = self.create_sublayer(LayerSpec(class_name, f"{self.spec.name}/{attribute}", config))
        sublayer._weight_owner = self._weight_owner
        sublayer._name_prefix = f"{self._name_prefix}{attribute}/"
        return self._call_with_masks(sublayer, args, kwargs)

    def _call_with_masks(self, sublayer: Layer, args: tuple[Any, ...], kwargs: Config) -> Any:
        args, kwargs = map_structure([args, kwargs], Value, lambda x: MaskedValue(x, self.mask_of(x)))
        return map_structure(sublayer.lower_call(args, kwargs), MaskedValue, lambda y: self.masked(y.value, y.mask))

    def lower_call(self, args: Sequence[Any], kwargs: Config) -> Any:
        """Run the layer function on arguments that contain MaskedValues.

        Returns a MaskedValue, or a list or dict of them. Raises ModelError if the config or an argument is invalid.
        """
        lowered = self.lowered
        definition = get_layer_definition(self.spec.class_name)
        if definition is None:
            raise UnsupportedError(f"{self.error_context}: this class is not supported")
        args, kwargs = self._unpack_arguments(definition, args, kwargs)
        if lowered.weight_specs is not None:
            inputs = [
                MaskedValue(x, self.mask_of(x)) for x in flatten_structure([args, kwargs]) if isinstance(x, Value)
            ]
            lowered.layer_inputs.setdefault(self.spec, []).extend(inputs)
        try:
            with g.name_scope(self.spec.name):
                result = definition.function(self, *args, **kwargs)
        except ShapeError as error:
            raise ModelError(f"{self.error_context}: {error}") from error
        except LayerserveError:
            raise
        except _INVALID_CONFIG_ERRORS as error:
            raise ModelError(f"{self.error_context}: invalid config or arguments: {error}") from error
        if self.spec.class_name in NORMALIZATION_CLASSES:
            result = map_structure(result, Value, self._round_to_float32)
        self._record_outputs(flatten_structure(result))
        if lowered.weight_specs is not None:
            self.reject_unread_keys(*definition.ignores)
        if self.flag("drops_mask"):
            return map_structure(result, Value, MaskedValue)
        default_mask = self.mask if definition.keeps_mask else None
        return map_structure(result, Value, lambda y: MaskedValue(y, self._output_masks.get(y, default_mask)))

    def reject_unread_keys(self, *ignored_keys: str) -> None:
        """Raise UnsupportedError if a config key is set, was not read and is not in `ignored_keys`."""
        self.ignore_keys(*METADATA_KEYS, *ignored_keys)
        if unread_keys := [key for key in self.get_unread_keys() if not key.endswith(WEIGHT_OPTION_SUFFIXES)]:
            self.raise_unsupported(f"the option {', '.join(unread_keys)}")

    def _unpack_arguments(
        self, definition: LayerDefinition, args: Sequence[Any], kwargs: Config
    ) -> tuple[list[Any], Config]:
        """Return the arguments of the layer function, after moving the masks and `training` to this context."""

        def unwrap_value(x: MaskedValue) -> Value:
            value = (
                x.value if x.value.dtype != "float64" or accepts_float64(self.spec) else self._round_to_float32(x.value)
            )
            if self._masks.get(value) is None:
                self._masks[value] = None if value in self.lowered.unmasked_values else x.mask
            return value

        positional, keywords = map_structure([list(args), kwargs], MaskedValue, unwrap_value)
        inputs = [x for x in flatten_structure(positional[0] if positional else keywords) if isinstance(x, Value)]
        if "mask" not in definition.signature.parameters:
            explicit_masks = flatten_structure(keywords.pop("mask", None))
            self.has_explicit_mask = any(mask is not None for mask in explicit_masks)
            for x, mask in zip(inputs, explicit_masks, strict=False):
                if mask is not None:
                    self._masks[x] = g.cast(mask, "bool")
        self.mask = self._masks[inputs[0]] if inputs else None
        if self.mask is not None and len(self.path) == 1:
            self.lowered.latest_mask = self.mask
        if (training := keywords.pop("training", None)) is not None:
            self.training = training is True
        if positional and definition.input_type:
            positional[0] = self._convert_first_input(positional[0], definition.input_type)
        return positional, keywords

    def _round_to_float32(self, x: Value) -> Value:
        """Cast a float64 `x` once for all its consumers, because masks are tracked by the identity of a value."""
        if x.dtype != "float64":
            return x
        if x not in self._rounded_values:
            with g.name_scope(self.spec.name):
                self._rounded_values[x] = g.cast(x, "float32")
        return self._rounded_values[x]

    def _convert_first_input(self, argument: Any, input_type: type) -> Any:
        """Return `argument` as `input_type`: one Value, or a non-empty list of Values."""
        if input_type is Value and isinstance(argument, list) and len(argument) == 1:
            argument = argument[0]
        argument = map_structure(argument, np.ndarray, g.constant)
        items = argument if input_type is list else [argument]
        if not isinstance(items, list) or not items or not all(isinstance(x, Value) for x in items):
            self.raise_error(f"expected {'a list of tensors' if input_type is list else 'one tensor'} as the input")
        return argument

    def _record_outputs(self, results: list[Any]) -> None:
        """Validate and record the outputs of a call. Shape arithmetic may also return numbers and arrays."""
        if not results or not all(isinstance(y, Value | np.ndarray | np.generic | int | float) for y in results):
            self.raise_error("expected the layer function to return one or more tensors")
        outputs = [g.convert_to_value(y) for y in results]
        self.lowered.value_count += sum(1 + len(y.inputs) for y in outputs)
        if self.lowered.value_count > MAX_VALUES:
            raise LimitError(f"the model is too large: its layers use more than {MAX_VALUES:,} tensors")
        for y in outputs:
            if y.rank > MAX_RANK or y.size > MAX_ELEMENTS:
                raise LimitError(
                    f"{self.error_context}: an output of shape {list(y.shape[: MAX_RANK + 1])} is too large"
                )
        self.lowered.layer_outputs.setdefault(self.path, []).append(outputs)
        if self.config.get("activity_regularizer"):
            self.lowered.activity_regularizers += [
                (
                    self._round_to_float32(y),
                    self._create_config_ref("activity_regularizer"),
                )
                for y in outputs
            ]
