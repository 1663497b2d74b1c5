"""The importer of TensorFlow graphs: it interprets a signature's nodes for given input shapes, to build graph values.

Calls are inlined, shape arithmetic is folded and counted loops become `scan`. The ops that only compute a tensor are
defined in `framework_ops`; those for control flow, variables and tensor lists are defined here.
"""
