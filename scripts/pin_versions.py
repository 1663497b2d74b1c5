"""Print a constraints file.

By default it is constraints.txt: the versions that pip currently resolves for layerserve with its dev and s3 extras.
With --lowest, it has the lower bound of each dependency in pyproject.toml.
"""

import argparse
import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[1]


def resolve_packages(requirement):
    """Return the metadata of each package that pip would install for `requirement` in an empty environment."""
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "--ignore-installed", "--quiet", "--report", "-"]
    report = json.loads(subprocess.run([*command, requirement], check=True, stdout=subprocess.PIPE).stdout)
    return [item["metadata"] for item in report["install"]]


def list_newest_pins():
    packages = resolve_packages(f"{REPOSITORY_ROOT}[dev,s3]")
    return [
        f"{package['name'].lower()}=={package['version']}" for package in packages if package["name"] != "layerserve"
    ]


def list_lowest_pins():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    requirements = [*project["dependencies"], *project["optional-dependencies"]["s3"]]
    return [re.match(r"[\w-]+>=[\d.]+", requirement)[0].replace(">=", "==") for requirement in requirements]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lowest", action="store_true")
    if parser.parse_args().lowest:
        print("\n".join(list_lowest_pins()))
    else:
        print("# The versions that are tested together. `make constraints` renews them.")
        print("\n".join(sorted(list_newest_pins())))


if __name__ == "__main__":
    main()
