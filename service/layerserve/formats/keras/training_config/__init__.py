"""The saved loss, metrics and optimizer of a Keras or tfjs model."""
