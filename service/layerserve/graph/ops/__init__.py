"""The primitive ops, one module per family, each op with its shape rule."""
