"""Preprocessing layers for images, numeric features, vocabularies, text and audio."""
