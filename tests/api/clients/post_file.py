"""Usage: python post_file.py (URL FILE CONTENT_TYPE)... Prints each response on a line."""

import sys
from pathlib import Path

import requests

with requests.Session() as session:
    for url, path, content_type in zip(sys.argv[1::3], sys.argv[2::3], sys.argv[3::3], strict=True):
        with Path(path).open("rb") as file:
            print(session.post(url, data=file, headers={"Content-Type": content_type}).text)
