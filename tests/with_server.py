"""Run a command while a new server is running. Usage: python -m tests.with_server COMMAND...

Each argument that equals `URL` is replaced with the server's URL. The exit status is that of the command.
"""

import subprocess
import sys
import tempfile

from tests.server import ServerProcess

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, ServerProcess(directory) as server:
        exit_status = subprocess.call([server.url if argument == "URL" else argument for argument in sys.argv[1:]])
    sys.exit(exit_status)
