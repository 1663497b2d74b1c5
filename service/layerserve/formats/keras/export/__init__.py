"""Export of a model from any source framework to tfjs Layers or to a .keras file.

An export has three steps:

1. Layers that the target lacks are rewritten as equivalent layers that it has.
2. The result is serialized with the target's class names and config keys.
3. That topology is read back with the target's semantics, and must lower to the same graph. This detects differences
   that appear only with masks, or only with a particular option.
"""

from layerserve.formats.keras.export.keras_file import write_keras
from layerserve.formats.keras.export.keras_topology import serialize_model_config
from layerserve.formats.keras.export.tfjs_file import write_tfjs

__all__ = ["serialize_model_config", "write_keras", "write_tfjs"]
