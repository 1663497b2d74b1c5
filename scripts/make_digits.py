"""Train the bundled `digits` model and write its samples. Requires keras, tensorflow, scikit-learn and pillow."""

import json
from pathlib import Path

import keras
import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "service/layerserve/examples"
EXPECTED_OUTPUTS_PATH = Path(__file__).parents[1] / "tests/cli/digits_expected.json"
CLASS_LABELS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
TEST_SAMPLE_COUNT = 100


def train_model(images, digits):
    model = keras.Sequential(
        [
            keras.Input((8, 8), name="image"),
            keras.layers.Rescaling(1 / 255, name="scale"),
            keras.layers.Flatten(name="flatten"),
            keras.layers.Dense(64, activation="relu", name="hidden"),
            keras.layers.Dropout(0.2, name="dropout"),
            keras.layers.Dense(10, activation="softmax", name="digit"),
        ],
        name="digits",
    )
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(images, digits, epochs=40, batch_size=64, verbose=0)
    return model


def write_samples(images, digits, seven_image):
    header = [f"image_{index}" for index in range(64)] + ["label"]
    table = np.column_stack([images.reshape(len(images), -1), digits])
    np.savetxt(EXAMPLES_DIRECTORY / "samples.csv", table, fmt="%d", delimiter=",", header=",".join(header), comments="")
    np.savez_compressed(EXAMPLES_DIRECTORY / "samples.npz", x=images, y=digits)
    labeled_data = {"inputs": images.tolist(), "targets": digits.tolist()}
    (EXAMPLES_DIRECTORY / "labelled.json").write_text(json.dumps(labeled_data, separators=(",", ":")) + "\n")
    (EXAMPLES_DIRECTORY / "request.json").write_text(json.dumps({"instances": [seven_image.tolist()]}) + "\n")
    Image.fromarray(seven_image).save(EXAMPLES_DIRECTORY / "seven.png")


def main():
    keras.utils.set_random_seed(0)
    dataset = load_digits()
    permutation = np.random.default_rng(0).permutation(len(dataset.target))
    images = np.round(dataset.images[permutation] * 255 / 16).astype("uint8")
    digits = dataset.target[permutation].astype("int32")
    model = train_model(images[TEST_SAMPLE_COUNT:].astype("float32"), digits[TEST_SAMPLE_COUNT:])
    model.save(EXAMPLES_DIRECTORY / "digits/digits.keras")
    (EXAMPLES_DIRECTORY / "digits/labels.txt").write_text("\n".join(CLASS_LABELS) + "\n")

    images = images[:TEST_SAMPLE_COUNT]
    digits = digits[:TEST_SAMPLE_COUNT]
    seven_image = images[digits == 7][0]
    write_samples(images, digits, seven_image)

    # The tests compare the outputs of layerserve with these outputs of Keras.
    x = images.astype("float32")
    expected = {
        "results": model.evaluate(x, digits, verbose=0, return_dict=True),
        "first_rows": model.predict(x[:3], verbose=0).tolist(),
        "seven": model.predict(seven_image[None].astype("float32"), verbose=0)[0].tolist(),
    }
    EXPECTED_OUTPUTS_PATH.write_text(json.dumps(expected, indent=1) + "\n")
    print(expected["results"])


if __name__ == "__main__":
    main()
