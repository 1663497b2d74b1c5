"""The defaults and epsilons in which a framework or a release differs from the layer functions.

The reader writes them into each config, so that edits, snapshots and exports do not depend on the producer.
"""

from layerserve.formats.keras.dialects import Producer
from layerserve.layers.cells import CELL_BUILDERS
from layerserve.layers.regularizers import DEFAULT_PENALTY_FACTOR, EPSILON, TF_MIN_SQUARED_NORM, normalize_name
from layerserve.spec import Config

_RECURRENT_CLASS_PREFIXES = (*CELL_BUILDERS, "ConvLSTM")
_TFJS_GLOROT_NORMAL: Config = {
    "class_name": "VarianceScaling",
    "config": {"scale": 1, "mode": "fan_avg", "distribution": "normal"},
}


def apply_defaults(class_name: str, config: Config, producer: Producer) -> None:
    """Add the defaults of `producer` to `config` in place, for the keys that it omits."""
    if ">" in class_name:
        return
    for key, value in _get_defaults(class_name, producer).items():
        config.setdefault(key, value)
    for key, value in config.items():
        if key.endswith("_regularizer"):
            config[key] = _apply_regularizer_defaults(value, producer)


def get_min_squared_norm(class_name: str, producer: Producer) -> float:
    """Return the lower bound on the squared norm with which `producer` L2-normalizes in a layer of `class_name`."""
    if producer.dialect == "tfjs":
        return EPSILON if class_name == "Dot" else TF_MIN_SQUARED_NORM
    if producer.dialect == "keras2":
        return TF_MIN_SQUARED_NORM
    if class_name == "UnitNormalization":
        return 1e-24 if producer.version >= (3, 6) else TF_MIN_SQUARED_NORM
    return 1e-14


def _get_defaults(class_name: str, producer: Producer) -> Config:
    if class_name in ("Dot", "UnitNormalization", "SpectralNormalization"):
        return {"smallest_squared_norm": get_min_squared_norm(class_name, producer)}
    if class_name == "keras.ops.Gelu":  # unlike the activation of that name and tf.nn.gelu
        return {"approximate": True}
    if producer.dialect == "tfjs":
        return _get_tfjs_defaults(class_name)
    return _get_keras2_defaults(class_name, producer.version) if producer.dialect == "keras2" else {}


def _get_tfjs_defaults(class_name: str) -> Config:
    defaults: Config = {}
    if class_name == "Softmax":
        defaults["axis"] = 1
    if class_name == "DepthwiseConv2D":
        defaults["depthwise_initializer"] = _TFJS_GLOROT_NORMAL
    if class_name.startswith(("Dense", "Conv", *_RECURRENT_CLASS_PREFIXES)):
        defaults["kernel_initializer"] = _TFJS_GLOROT_NORMAL
    if class_name.startswith(("GRU", "LSTM", "ConvLSTM")):
        defaults["recurrent_activation"] = "hard_sigmoid"
    return defaults


def _get_keras2_defaults(class_name: str, version: tuple[int, ...]) -> Config:
    """Return the defaults of release `version`. Only early releases omit keys, so an unknown one counts as early."""
    defaults: Config = {}
    if class_name.startswith("ConvLSTM") or (class_name.startswith(("GRU", "LSTM")) and () < version < (2, 3)):
        defaults["recurrent_activation"] = "hard_sigmoid"
    if class_name.startswith("GRU"):
        defaults["reset_after"] = version >= (2, 4)
    return defaults


def _apply_regularizer_defaults(regularizer: object, producer: Producer) -> object:
    """Return `regularizer` with explicit factors if it is an L1L2 whose default factors in `producer` are not 0."""
    factors = dict.fromkeys(("l1", "l2"), DEFAULT_PENALTY_FACTOR)
    match regularizer:
        case str(name) if normalize_name(name) == "l1l2" and producer.dialect == "tfjs":
            return {"class_name": "L1L2", "config": factors}
        case "l1_l2" if producer.dialect == "keras2":
            return {"class_name": "L1L2", "config": factors}
        case {"class_name": "L1L2", "config": dict(config)} if producer.dialect == "tfjs":
            return {"class_name": "L1L2", "config": factors | config}
    return regularizer
