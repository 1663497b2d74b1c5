"""One reader per data file format."""
