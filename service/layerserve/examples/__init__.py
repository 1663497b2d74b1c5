"""The bundled `digits` classifier and its held-out samples. README.md beside this file credits the data."""

from pathlib import Path

DIGITS_FILES = Path(__file__).parent
DIGITS_MODEL = DIGITS_FILES / "digits"
