"""Writes one benchmark model, in the peer environment: `python -m benchmarks.model_builder NAME`.

The files are NAME.keras, the directory NAME.savedmodel, NAME.onnx, NAME.tflite if LiteRT can convert the model, and
NAME.npz with inputs `x` and Keras's outputs `y`.
"""

import sys
from functools import partial

import keras
import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
import tf_keras
from keras import applications, layers

from benchmarks import BUILD_DIRECTORY
from benchmarks.models import MODEL_DIRECTORY, get_model_path

PUBLISHED_DIRECTORY = BUILD_DIRECTORY / "published"
EXAMPLE_ROW_COUNT = 4
ONNX_OPSET = 18


def build_mlp():
    hidden_layers = [layers.Dense(64, "relu"), layers.Dense(32, "relu")]
    return keras.Sequential([keras.Input((30,)), *hidden_layers, layers.Dense(1, "sigmoid")])


def build_wide_mlp():
    hidden_layers = [layers.Dense(512, "relu"), layers.Dense(512, "relu")]
    return keras.Sequential([keras.Input((784,)), *hidden_layers, layers.Dense(10, "softmax")])


def build_mnist():
    stack = [keras.Input((28, 28, 1))]
    for filter_count in (32, 64):
        stack += [layers.Conv2D(filter_count, 3, activation="relu"), layers.MaxPooling2D()]
    return keras.Sequential([*stack, layers.Flatten(), layers.Dense(10, "softmax")])


def build_bilstm():
    return keras.Sequential(
        [
            keras.Input((200,), dtype="int32"),
            layers.Embedding(20000, 128),
            layers.Bidirectional(layers.LSTM(64, return_sequences=True)),
            layers.Bidirectional(layers.LSTM(64)),
            layers.Dense(1, "sigmoid"),
        ]
    )


def build_transformer():
    tokens = keras.Input((128,), dtype="int32")
    x = layers.Embedding(20000, 128)(tokens)
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(128)(layers.Dense(512, "gelu")(x)))
    return keras.Model(tokens, layers.Dense(2, "softmax")(layers.GlobalAveragePooling1D()(x)))


def build_unet():
    def apply_convolutions(x, filter_count):
        for _ in range(2):
            x = layers.Conv2D(filter_count, 3, padding="same", activation="relu")(x)
        return x

    x = image = keras.Input((128, 128, 3))
    skip_connections = []
    for filter_count in (32, 64, 128):
        skip_connections.append(apply_convolutions(x, filter_count))
        x = layers.MaxPooling2D()(skip_connections[-1])
    x = apply_convolutions(x, 256)
    for skip_connection in reversed(skip_connections):
        filter_count = skip_connection.shape[-1]
        upsampled = layers.Conv2DTranspose(filter_count, 2, 2)(x)
        x = apply_convolutions(layers.Concatenate()([upsampled, skip_connection]), filter_count)
    return keras.Model(image, layers.Conv2D(1, 1, activation="sigmoid")(x))


def build_gru():
    stack = [layers.GRU(128, return_sequences=True), layers.GRU(96), layers.Dense(12, "softmax")]
    return keras.Sequential([keras.Input((100, 40)), *stack])


def build_text_cnn():
    tokens = keras.Input((400,), dtype="int32")
    embeddings = layers.Embedding(10000, 100)(tokens)
    branches = [
        layers.GlobalMaxPooling1D()(layers.Conv1D(100, kernel_size, activation="relu")(embeddings))
        for kernel_size in (3, 4, 5)
    ]
    return keras.Model(tokens, layers.Dense(4, "softmax")(layers.Concatenate()(branches)))


def build_audio_cnn():
    stack = [keras.Input((16000, 1)), layers.Conv1D(32, 80, 4, activation="relu"), layers.MaxPooling1D(4)]
    for filter_count in (64, 128, 128):
        stack += [layers.Conv1D(filter_count, 9, padding="same"), layers.BatchNormalization(), layers.ReLU()]
        stack += [layers.MaxPooling1D(4)]
    return keras.Sequential([*stack, layers.GlobalAveragePooling1D(), layers.Dense(35, "softmax")])


def build_autoencoder():
    encoder = [layers.Conv2D(filter_count, 3, 2, "same", activation="relu") for filter_count in (16, 32, 64)]
    decoder = [layers.Conv2DTranspose(filter_count, 3, 2, "same", activation="relu") for filter_count in (64, 32, 16)]
    output_layer = layers.Conv2D(3, 3, 1, "same", activation="sigmoid")
    return keras.Sequential([keras.Input((64, 64, 3)), *encoder, *decoder, output_layer])


def build_odd_channels():
    stack = [keras.Input((45, 37, 5))]
    for filter_count, kernel_size in ((13, 5), (27, 3), (51, 3)):
        stack += [layers.Conv2D(filter_count, kernel_size, padding="same", activation="elu")]
        stack += [layers.AveragePooling2D(2)]
    return keras.Sequential([*stack, layers.Flatten(), layers.Dense(77, "tanh"), layers.Dense(7)])


def build_tabular():
    stack = [keras.Input((57,))]
    for unit_count in (200, 100, 50):
        stack += [layers.Dense(unit_count), layers.BatchNormalization(), layers.Activation("silu")]
    return keras.Sequential([*stack, layers.Dense(3, "softmax")])


def load_published_model(file_name, framework):
    """Load a third-party model file with `framework`, which is the Keras major version that wrote it."""
    path = PUBLISHED_DIRECTORY / file_name
    if not path.is_file():
        sys.exit(f"{path} does not exist; docs/benchmarks.md says where to download it")
    return framework.models.load_model(str(path), compile=False)


MODEL_FACTORIES = {
    "mlp": build_mlp,
    "wide_mlp": build_wide_mlp,
    "mnist": build_mnist,
    "bilstm": build_bilstm,
    "transformer": build_transformer,
    "unet": build_unet,
    "mobilenet": partial(applications.MobileNetV2, weights=None),
    "resnet50": partial(applications.ResNet50, weights=None),
    # The rest are held out: the engine is not tuned on them.
    "gru": build_gru,
    "text_cnn": build_text_cnn,
    "audio_cnn": build_audio_cnn,
    "autoencoder": build_autoencoder,
    "odd_channels": build_odd_channels,
    "tabular": build_tabular,
    "efficientnet": partial(applications.EfficientNetB0, weights=None),
    "densenet": partial(applications.DenseNet121, weights=None),
    "inception": partial(applications.InceptionV3, weights=None),
    "xception": partial(applications.Xception, weights=None),
    "mobilenet_v3": partial(applications.MobileNetV3Large, (224, 224, 3), weights=None),
    "convnext": partial(applications.ConvNeXtTiny, weights=None),
    "lane_segmentation": partial(load_published_model, "full_CNN_model.h5", tf_keras),
    "emotion": partial(load_published_model, "fer2013_mini_XCEPTION.102-0.66.hdf5", tf_keras),
    "wakeword": partial(load_published_model, "str_ww_ref_model.h5", tf_keras),
    "turbofan": partial(load_published_model, "binary_model.h5", tf_keras),
    "acoustic": partial(load_published_model, "autoencoder.keras", keras),
    "demand": partial(load_published_model, "transformer_model.keras", keras),
}


def generate_inputs(model):
    input_spec = model.inputs[0]
    shape = (EXAMPLE_ROW_COUNT, *input_spec.shape[1:])
    rng = np.random.default_rng(0)
    return rng.integers(1, 1000, shape, "int32") if input_spec.dtype == "int32" else rng.random(shape, "float32")


def fit_normalization_statistics(model, x):
    """Set the batch normalization statistics to those of `x`. The initial ones make the activations vanish."""
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    model(x, training=True)


def replace_erfc_nodes(graph):
    """Replace each Erfc with 1 - Erf. tf2onnx leaves gelu's Erfc in the graph, and ONNX has no such operator."""
    nodes = []
    for node in graph.node:
        if node.op_type != "Erfc":
            nodes.append(node)
            continue
        one_name = f"{node.name}/one"
        erf_name = f"{node.name}/erf"
        nodes += [
            onnx.helper.make_node("Constant", [], [one_name], value_float=1.0),
            onnx.helper.make_node("Erf", node.input, [erf_name]),
            onnx.helper.make_node("Sub", [one_name, erf_name], node.output),
        ]
    graph.ClearField("node")
    graph.node.extend(nodes)


def convert_to_onnx(model):
    signature = [tf.TensorSpec(model.inputs[0].shape, model.inputs[0].dtype, name="x")]
    onnx_model, _ = tf2onnx.convert.from_function(tf.function(lambda x: model(x)), signature, opset=ONNX_OPSET)
    replace_erfc_nodes(onnx_model.graph)
    return onnx_model


def export_saved_model(model, path):
    if isinstance(model, tf_keras.Model):
        model.save(path, save_format="tf")
    else:
        model.export(path, verbose=False)


def write_model_files(name):
    keras.utils.set_random_seed(0)
    model = MODEL_FACTORIES[name]()
    x = generate_inputs(model)
    fit_normalization_statistics(model, x)
    MODEL_DIRECTORY.mkdir(parents=True, exist_ok=True)
    model.save(get_model_path(name))
    export_saved_model(model, get_model_path(name, ".savedmodel"))
    onnx.save(convert_to_onnx(model), get_model_path(name, ".onnx"))
    try:
        get_model_path(name, ".tflite").write_bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())
    except Exception as error:  # the converter rejects recurrent layers with a variable batch size
        print(f'model "{name}": conversion to LiteRT failed: {error}', file=sys.stderr)
    np.savez(get_model_path(name, ".npz"), x=x, y=np.asarray(model(x)))


def main():
    (name,) = sys.argv[1:]
    if name not in MODEL_FACTORIES:
        sys.exit(f'unknown model "{name}"; expected one of {", ".join(MODEL_FACTORIES)}')
    write_model_files(name)


if __name__ == "__main__":
    main()
