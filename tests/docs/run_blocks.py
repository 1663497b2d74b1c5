"""Run the code blocks of one page in order. Standard input is a JSON list of [location, language, code]."""

import json
import subprocess
import sys
from pathlib import Path

# Each sh block runs in a new shell. The file ../variables passes its variables to the next block.
SHELL_SCRIPT_TEMPLATE = """
set -eao pipefail
source ../variables
curl() {{ command curl --silent --show-error --fail-with-body "$@"; }}
{code}
export -p > ../variables
"""

if __name__ == "__main__":
    Path("../variables").touch()
    sys.path[0] = ""  # Import from the working directory, as an interactive session does.
    namespace = {"__name__": "__main__"}
    for location, language, code in json.load(sys.stdin):
        if language == "python":
            exec(compile(code, location, "exec"), namespace)
        elif exit_status := subprocess.call(["bash", "-c", SHELL_SCRIPT_TEMPLATE.format(code=code)]):
            sys.exit(f"the example at {location} exited with status {exit_status}")
