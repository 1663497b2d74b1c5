"""The registry of layer classes, and the `layer` decorator that adds to it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from layerserve.graph import Value

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class LayerDefinition:
    """A layer function and the options of its `layer` decorator."""

    function: Callable[..., Any]
    keeps_mask: bool
    ignores: tuple[str, ...]

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def input_type(self) -> type | None:
        """Value if the first input is annotated as one tensor, list if as a list of tensors, and otherwise None."""
        parameters = list(self.signature.parameters.values())
        if len(parameters) < 2 or parameters[1].kind == inspect.Parameter.VAR_POSITIONAL:
            return None
        annotation = parameters[1].annotation
        if annotation is Value:
            return Value
        return list if annotation == list[Value] else None


LAYER_DEFINITIONS: dict[str, LayerDefinition] = {}
# Known classes that cannot be served, each with the reason and an alternative.
UNSUPPORTED_LAYERS: dict[str, str] = {}


def layer(*class_names: str, keeps_mask: bool = False, ignores: tuple[str, ...] = ()) -> Callable[[Function], Function]:
    """Register `function(layer, *args, **kwargs)`, which returns a Value or a list of Values, as `class_names`.

        @layer("Scale", keeps_mask=True)
        def scale(layer: Layer, x: Value) -> Value:
            return x * layer.weight("gamma", x.shape[-1:], initializer="ones") + layer.number("offset", 0.0)

    The arguments are those of the Keras layer's `call`, except `mask` and `training`, which are attributes of
    `layer`. The function must request its weights in the order in which Keras creates them. With `keeps_mask`, the
    output has the input's mask. Loading fails if a config key is set, is not read and is not listed in `ignores`.
    """

    def register_function(function: Function) -> Function:
        LAYER_DEFINITIONS.update(dict.fromkeys(class_names, LayerDefinition(function, keeps_mask, ignores)))
        return function

    return register_function


def get_layer_definition(class_name: str) -> LayerDefinition | None:
    """Return the definition of `class_name`, or None.

    Keras saves a custom class as "package>Name". It matches a plugin under either name, but never a built-in layer.
    """
    if class_name in LAYER_DEFINITIONS:
        return LAYER_DEFINITIONS[class_name]
    definition = LAYER_DEFINITIONS.get(class_name.rpartition(">")[2])
    if definition is None or definition.function.__module__.startswith("layerserve."):
        return None
    return definition


def register_unsupported(*class_names: str, reason: str) -> None:
    UNSUPPORTED_LAYERS.update(dict.fromkeys(class_names, reason))
