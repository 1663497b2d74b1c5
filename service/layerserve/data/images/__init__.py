"""Image decoding, resizing and image data sets."""
