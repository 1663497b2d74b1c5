"""Write expected.npz: sample image files, and the pixels that Keras reads from them.

Run it with Keras 3, TensorFlow and Pillow installed.
A key is `file/NAME`, or `NAME/CHANNELS/HEIGHT/WIDTH/RESIZE/INTERPOLATION`.
"""

import io
import itertools
import struct
import tempfile
import zlib
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

COLOR_MODES = {1: "grayscale", 3: "rgb", 4: "rgba"}

rng = np.random.default_rng(0)


def encode_image(image, format="PNG", **options):
    image.save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


def create_noise(height, width, *channels):
    return Image.fromarray(rng.integers(0, 256, (height, width, *channels), np.uint8))


def insert_png_chunk(content, chunk_type, payload):
    chunk = struct.pack(">I", len(payload)) + chunk_type + payload + struct.pack(">I", zlib.crc32(chunk_type + payload))
    return content[:33] + chunk + content[33:]


def load_with_keras(content, channels, size, resize, interpolation):
    if interpolation == "nearest" and resize != "pad":
        image = keras.utils.load_img(
            io.BytesIO(content), COLOR_MODES[channels], size, keep_aspect_ratio=resize == "crop"
        )
        return keras.utils.img_to_array(image)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "image.png").write_bytes(content)
        dataset = keras.utils.image_dataset_from_directory(
            directory,
            labels=None,
            color_mode=COLOR_MODES[channels],
            batch_size=None,
            image_size=size,
            shuffle=False,
            interpolation=interpolation,
            crop_to_aspect_ratio=resize == "crop",
            pad_to_aspect_ratio=resize == "pad",
            verbose=False,
        )
        return next(iter(dataset)).numpy()


def main():
    rgb = encode_image(create_noise(7, 9, 3))
    geometry_files = {
        f"{height}x{width}": encode_image(create_noise(height, width, 3))
        for height, width in ((4, 5), (12, 20), (41, 23))
    }
    color_files = {
        "rgb": rgb,
        "srgb": insert_png_chunk(rgb, b"sRGB", b"\0"),
        "gamma": insert_png_chunk(rgb, b"gAMA", struct.pack(">I", 55556)),
        "rgba": encode_image(create_noise(7, 9, 4)),
        "gray": encode_image(create_noise(7, 9)),
        "gray_alpha": encode_image(create_noise(7, 9, 2)),
        "bilevel": encode_image(create_noise(7, 9).convert("1")),
        "palette": encode_image(create_noise(7, 9, 3).quantize(8), transparency=bytes([0, 100, 200])),
    }
    rgb_files = {format.lower(): encode_image(create_noise(7, 9, 3), format) for format in ("BMP", "GIF")}
    jpeg_files = {"jpeg": encode_image(create_noise(48, 64, 3), "JPEG")}
    filters = ("bilinear", "bicubic", "nearest")
    arrays = {}
    for files, *choices in (
        (geometry_files, [3], [(6, 6), (5, 14)], ["stretch", "crop", "pad"], filters),
        (color_files, [1, 3, 4], [(5, 6)], ["stretch"], ["bilinear", "nearest"]),
        (rgb_files, [3], [(5, 6)], ["stretch"], ["bilinear", "nearest"]),
        (jpeg_files, [1, 3], [(5, 6)], ["stretch"], ["bilinear", "nearest"]),
    ):
        for name, channels, size, resize, interpolation in itertools.product(files, *choices):
            arrays[f"file/{name}"] = np.frombuffer(files[name], np.uint8)
            key = f"{name}/{channels}/{size[0]}/{size[1]}/{resize}/{interpolation}"
            arrays[key] = load_with_keras(files[name], channels, size, resize, interpolation)

    # Keras's loaders read 8 bits, so the reference for 16 is TensorFlow's decoder.
    for source_channels in (1, 2, 3, 4):
        name = f"depth16_{source_channels}"
        content = tf.io.encode_png(rng.integers(0, 65536, (7, 9, source_channels), np.uint16)).numpy()
        arrays[f"file/{name}"] = np.frombuffer(content, np.uint8)
        for channels, size in itertools.product(COLOR_MODES, [(7, 9), (5, 6)]):
            pixels = tf.image.resize(tf.io.decode_png(content, channels, tf.uint16), size)
            arrays[f"{name}/{channels}/{size[0]}/{size[1]}/stretch/bilinear"] = pixels.numpy()
    np.savez_compressed(Path(__file__).with_name("expected.npz"), **arrays)


if __name__ == "__main__":
    main()
