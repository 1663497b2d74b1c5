#!/bin/sh
# Install the third-party clients in a separate directory, because they pin other versions of our dependencies.
# Usage: install.sh DIRECTORY, then LAYERSERVE_TEST_CLIENTS=DIRECTORY pytest -m external tests/api
set -eu
python3 -m venv "$1/venv"
"$1/venv/bin/python" -m pip install --quiet -r "$(dirname "$0")/requirements.txt"
npm install --prefix "$1" --silent --no-audit --no-fund --ignore-scripts \
    @tensorflow/tfjs@4.22.0 openapi-fetch@0.17.0 openapi-typescript@7.13.0 typescript@5.9.3
