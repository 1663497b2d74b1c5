"""Translation of the Python bytecode in a Lambda layer's config to a program that `layers/lambdas` lowers.

The bytecode is only data: it is parsed here, and never passed to the interpreter.
"""
