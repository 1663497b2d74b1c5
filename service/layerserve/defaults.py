"""Defaults that several packages share."""

DEFAULT_BATCH_SIZE = 32  # as in Keras and tfjs
