"""Write the server's OpenAPI document to openapi.yaml. Usage: python scripts/write_openapi.py [OUTPUT_PATH]"""

import json
import sys
from pathlib import Path

import yaml

from layerserve.api import create_app
from layerserve.serving.settings import Settings

DEFAULT_OUTPUT_PATH = Path(__file__).parents[1] / "openapi.yaml"


def render_yaml():
    # The JSON round trip copies shared objects, which YAML would otherwise write as anchors.
    document = json.loads(json.dumps(create_app(Settings()).openapi()))
    return yaml.safe_dump(document, sort_keys=False, width=120, default_flow_style=None, allow_unicode=True)


if __name__ == "__main__":
    output_path = Path(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_OUTPUT_PATH
    output_path.write_text(render_yaml(), encoding="utf-8")
