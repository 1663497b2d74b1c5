#!/usr/bin/env bash
# Run the offline commands on Python for Windows, under Wine. Requires wine and micromamba. $1 is a work directory.
set -euo pipefail
repository=$(realpath "$(dirname "$0")/..")
rm -rf "$1"
mkdir -p "$1/data"
cd "$1/data"

# Python 3.12 and later query WMI, and NumPy calls C runtime functions, in ways that Wine 8 does not implement.
micromamba create --yes --quiet --prefix ../python --platform win-64 --channel conda-forge python=3.11
export WINEPREFIX=$PWD/../wine WINEDEBUG=-all
wine winecfg -v win10
# Only Python has a native C runtime, so Wine cannot create its prefix with this override.
export WINEDLLOVERRIDES=ucrtbase=n

# pip would evaluate environment markers for this machine, so the dependencies are installed without resolving them.
"$repository/.venv/bin/pip" install --quiet --no-compile --no-deps --only-binary :all: --platform win_amd64 \
    --python-version 3.11 --target ../packages colorama -r <(grep -v ^uvloop "$repository/constraints.txt")
export PYTHONPATH="Z:$repository/service;Z:$PWD/../packages"

# Under Wine, Python needs pipes as its standard streams.
run_command() { : | wine ../python/python.exe -m layerserve "$@" 2>&1 | cat; }

run_command --help | grep predict
run_command example
run_command summary digits | grep "Total params"
run_command predict digits seven.png --top-k 1 | grep ^7,seven
run_command fit digits samples.npz --output tuned.keras
run_command convert tuned.keras tuned
run_command evaluate tuned samples.csv | grep "samples *100"
