"""Readers of TensorFlow graphs. Only `detection` is imported before one is needed, because the rest import protobuf."""
