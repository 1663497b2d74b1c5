"""A sample image and model, shared by the image tests."""

import io

import numpy as np
from PIL import ExifTags, Image

from tests.data.stubs import create_spec, create_stub_model, read_rows

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
RGB_MODEL = create_stub_model(create_spec("image", 4, 6, 3))


def encode_image(pixels, format="PNG", orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, format, exif=exif)
    return stream.getvalue()


def read_image(content, model, **options):
    return read_rows(content, "image", model, **options).inputs[0][0]
