"""Builds three models that contain their preprocessing: lookups, tokenization and hashing.

Each has NAME.keras, and NAME.npz with ROW_COUNT rows of each input under its name and Keras's outputs under "y".
Only the builders import Keras, so a suite can import this module without it.
"""

import string
import subprocess
import sys

import numpy as np

from benchmarks import REPOSITORY_ROOT
from benchmarks.contenders import create_peer
from benchmarks.models import MODEL_DIRECTORY, get_model_path

PIPELINE_MODELS = ("tabular_pipeline", "text", "recommender")
ROW_COUNT = 1000


def build_missing_pipeline_models() -> None:
    if missing_names := [name for name in PIPELINE_MODELS if not get_model_path(name, ".npz").exists()]:
        print(f"Building {', '.join(missing_names)} in {MODEL_DIRECTORY}", file=sys.stderr)
        builder = create_peer("model builder")
        command = [builder.python, "-m", "benchmarks.pipeline_models", *missing_names]
        subprocess.run(command, cwd=REPOSITORY_ROOT, env=builder.environment, check=True)


def load_pipeline_examples(name: str, row_count: int = 1) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the first `row_count` inputs of model `name` by input name, and Keras's outputs for them."""
    with np.load(get_model_path(name, ".npz")) as arrays:
        return {key: arrays[key][:row_count] for key in arrays if key != "y"}, arrays["y"][:row_count]


def build_tabular(keras, generator):
    """An MLP over 8 normalized numbers and 4 one-hot encoded categories."""
    layers = keras.layers
    columns = {f"number_{index}": generator.normal(50, 10, ROW_COUNT).astype(np.float32) for index in range(8)}
    inputs = {name: keras.Input((1,), name=name) for name in columns}
    features = [layers.Normalization(mean=50, variance=100)(number) for number in inputs.values()]
    for index, category_count in enumerate((3, 12, 50, 200)):
        name = f"category_{index}"
        categories = [f"category {number}" for number in range(category_count)]
        columns[name] = generator.choice(categories, ROW_COUNT)
        inputs[name] = keras.Input((1,), dtype="string", name=name)
        features.append(layers.StringLookup(vocabulary=categories, output_mode="one_hot")(inputs[name]))
    head = layers.Dense(64, activation="relu")(layers.concatenate(features))
    return keras.Model(inputs, layers.Dense(1, activation="sigmoid")(head)), columns


def build_text(keras, generator):
    """The mean embedding of 20 to 99 words from a vocabulary of about 10,000."""
    layers = keras.layers
    letters = list(string.ascii_lowercase)
    words = np.unique(["".join(generator.choice(letters, size)) for size in generator.integers(3, 9, 10_000)])
    texts = [
        f"{' '.join(generator.choice(words, size))}.".capitalize() for size in generator.integers(20, 100, ROW_COUNT)
    ]
    inputs = {"text": keras.Input((1,), dtype="string", name="text")}
    vectorizer = layers.TextVectorization(vocabulary=words.tolist(), output_sequence_length=100)
    embeddings = layers.Embedding(vectorizer.vocabulary_size(), 32)(vectorizer(inputs["text"]))
    score = layers.Dense(1, activation="sigmoid")(layers.GlobalAveragePooling1D()(embeddings))
    return keras.Model(inputs, score), {"text": np.array(texts)}


def build_recommender(keras, generator):
    """The dot product of two towers: one for 50,000 int64 user ids, and one for hashed item names."""
    layers = keras.layers
    user_ids = np.unique(generator.integers(1, 2**40, 50_000))
    inputs = {
        "user_id": keras.Input((1,), dtype="int64", name="user_id"),
        "item_id": keras.Input((1,), dtype="string", name="item_id"),
    }

    def build_tower(indices, index_count):
        return layers.Dense(32, activation="relu")(layers.Flatten()(layers.Embedding(index_count, 32)(indices)))

    user = build_tower(layers.IntegerLookup(vocabulary=user_ids)(inputs["user_id"]), len(user_ids) + 1)
    item = build_tower(layers.Hashing(20_000)(inputs["item_id"]), 20_000)
    columns = {
        "user_id": generator.choice(user_ids, ROW_COUNT),
        "item_id": np.array([f"item-{number}" for number in generator.integers(10**6, size=ROW_COUNT)]),
    }
    return keras.Model(inputs, layers.dot([user, item], axes=1)), columns


def main() -> None:
    import keras
    import tensorflow as tf

    builders = dict(zip(PIPELINE_MODELS, (build_tabular, build_text, build_recommender), strict=True))
    MODEL_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[1:] or PIPELINE_MODELS:
        keras.utils.set_random_seed(0)
        model, columns = builders[name](keras, np.random.default_rng(0))
        x = {key: column[:, None] for key, column in columns.items()}
        model.save(get_model_path(name))
        y = model({key: tf.constant(array) for key, array in x.items()})
        np.savez(get_model_path(name, ".npz"), **x, y=np.asarray(y))


if __name__ == "__main__":
    main()
