"""The op nodes that tensor arithmetic adds to a functional model: keras.ops, TFOpLambda and raw TensorFlow ops.

Model files bind the parameters of these functions by keyword, so their names are part of the file formats.
"""
