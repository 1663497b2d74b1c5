"""Import and export of the Keras and tfjs Layers formats."""
