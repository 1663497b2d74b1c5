"""Model files from outside the store: watched PATHs, local paths and URLs."""
