"""Random mutations of model files and request bodies. Each function draws from `rng`, a random.Random."""

import base64
import io
import json
import re
import zipfile

import h5py

from tests.soak.graph_mutators import mutate_checkpoint, mutate_graph_file

# A marshalled code object in base64, which starts with the type byte 0x63 or 0xE3 and a small argument count.
LAMBDA_CODE_PATTERN = re.compile(r"[4Y]w[AEIM]AAA[\w+/=]{40,}")
EDGE_CASE_VALUES = (
    *(None, True, False, 0, 1, -1, 2, 3, 7, 255, 10**5, 2**31 - 1, 2**31, -(2**31) - 1, 2**63, 10**30),
    *(0.5, -0.0, 1e-40, 1e39, float("nan"), float("inf")),
    *("", "x", "1", "../x", "same", "relu", "\x00", "\ud800", "é" * 300),
    *([], [[]], [None], [0], [-1], [1, 1], [1, [2]], [10**6, 10**6], ["x"], {}, {"b64": "!"}, {"b64": "AAAA"}),
    {"class_name": "Dense", "config": {}},
)
EDGE_CASE_BYTES = (
    *(b"\x00", b"\xff", b"\xff" * 4, b"\xff" * 8, b"\x00" * 8, b"\x7f\xff\xff\xff", b"\x01"),
    *(b"[", b'"', b",", b"\n"),
)


def mutate_bytes(content, rng):
    """Return `content` after up to 8 truncations, deletions, duplications or overwrites."""
    content = bytearray(content)
    for _ in range(rng.choice((1, 1, 2, 8))):
        offset = rng.randrange(max(len(content), 1))
        match rng.randrange(8):
            case 0:
                del content[offset:]
            case 1:
                del content[offset : offset + rng.randint(1, 16)]
            case 2:
                content[offset:offset] = content[offset : offset + rng.randint(1, 64)]
            case 3 | 4:
                replacement = rng.choice(EDGE_CASE_BYTES)
                content[offset : offset + len(replacement)] = replacement
            case _:
                content[offset : offset + 1] = rng.randbytes(1)
    return bytes(content)


def mutate_json(text, rng):
    """Return the JSON `text` as bytes, with one or two values replaced, removed, duplicated or wrapped in a list."""
    root = [json.loads(text)]
    if (lambda_locations := _find_lambda_code(root)) and rng.random() < 0.8:
        container, key = rng.choice(lambda_locations)
        container[key] = base64.encodebytes(_mutate_bytecode(base64.b64decode(container[key]), rng)).decode()
        return json.dumps(root[0]).encode()
    for _ in range(rng.choice((1, 1, 2))):
        locations = list(_iterate_locations(root))
        container, key = rng.choice(locations)
        match rng.randrange(8):
            case 0 if container is not root:
                del container[key]
            case 1 if isinstance(container, list):
                container.insert(key, container[key])
            case 2:
                source_container, source_key = rng.choice(locations)
                container[key] = json.loads(json.dumps(source_container[source_key]))
            case 3:
                container[key] = [container[key]]
            case _:
                container[key] = json.loads(json.dumps(rng.choice(EDGE_CASE_VALUES)))
    return json.dumps(root[0]).encode()


def _find_lambda_code(root):
    return [
        (container, key)
        for container, key in _iterate_locations(root)
        if isinstance(container[key], str) and LAMBDA_CODE_PATTERN.match(container[key])
    ]


def _mutate_bytecode(code, rng):
    """Return the marshalled `code` with changed instructions or constants. Most mutations keep its lengths valid."""
    match = re.search(rb"[s\xf3](..)\0\0", code, re.DOTALL)  # the first bytes object holds the instructions
    if match is None or rng.random() < 0.15:
        return mutate_bytes(code, rng)
    code = bytearray(code)
    instruction_offsets = range(match.end(), match.end() + int.from_bytes(match[1], "little") - 1, 2)
    for _ in range(rng.choice((1, 1, 2, 3))):
        offset, other_offset = rng.choices(instruction_offsets, k=2)
        match rng.randrange(5):
            case 0:
                code[offset] = rng.randrange(256)
            case 1:
                code[offset + 1] = rng.choice((0, 1, 2, 3, 4, 5, 255))
            case 2:
                code[offset : offset + 2] = code[other_offset : other_offset + 2]
            case _:
                constant_offset = rng.randrange(instruction_offsets.stop, min(len(code), instruction_offsets.stop + 60))
                code[constant_offset] = rng.choice(b"\0\1\2\3\x7f\x80\xffNTF.igr)(")
    return bytes(code)


def _iterate_locations(container):
    """Yield (container, key) for each value in `container`, recursively.

    A list of values other than objects contributes only 4 items, so that tensor elements do not dominate the sample.
    """
    keys = list(container) if isinstance(container, dict) else range(len(container))
    if isinstance(container, list) and container and not isinstance(container[0], dict):
        keys = keys[:4]
    for key in keys:
        yield container, key
        if isinstance(container[key], dict | list):
            yield from _iterate_locations(container[key])


def mutate_model(files, rng, keeps_container=False):
    """Return `files`, a model's contents by name, with one mutation. `keeps_container` is as in `mutate_file`."""
    weights = [1 if name.endswith((".bin", ".txt")) or name.startswith("variables/") else 9 for name in files]
    [name] = rng.choices(list(files), weights)
    if name.startswith("variables/") and rng.random() < 0.8:
        return files | mutate_checkpoint(files, rng, mutate_bytes)
    is_graph = name.endswith(".pb") or (name.endswith(".json") and b'"graph-model"' in files[name])
    if is_graph and rng.random() < 0.8:
        return files | {name: mutate_graph_file(name, files[name], rng)}
    return files | {name: mutate_file(name, files[name], rng, keeps_container)}


def mutate_file(file_name, content, rng, keeps_container=False):
    """Return a mutation of `content` for the format that the suffix of `file_name` indicates.

    Most mutations keep the container format valid, because a corrupt container is rejected at its first checksum.
    With `keeps_container`, only the configuration in a .keras or .h5 file changes.
    """
    if keeps_container and file_name.endswith((".keras", ".h5")):
        return (
            _mutate_h5_config(content, rng) if file_name.endswith(".h5") else _mutate_zip(content, rng, "config.json")
        )
    if rng.random() < 0.2:
        return mutate_bytes(content, rng)
    if file_name.endswith(".json"):
        return mutate_json(content, rng)
    if file_name.endswith((".keras", ".npz")):
        return _mutate_zip(content, rng)
    if file_name.endswith(".h5") and "weights" not in file_name and rng.random() < 0.5:
        return _mutate_h5_config(content, rng)
    return mutate_bytes(content, rng)


def _mutate_zip(content, rng, selected_name=None):
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as input_archive, zipfile.ZipFile(buffer, "w") as output_archive:
        names = input_archive.namelist()
        selected_name = selected_name or rng.choices(names, [5 if name == "config.json" else 1 for name in names])[0]
        for name in names:
            entry_content = input_archive.read(name)
            if name == selected_name:
                entry_content = mutate_file(name, entry_content, rng)
            output_archive.writestr(name, entry_content)
    return buffer.getvalue()


def _mutate_h5_config(content, rng):
    buffer = io.BytesIO(content)
    with h5py.File(buffer, "r+") as file:
        file.attrs["model_config"] = mutate_json(file.attrs["model_config"], rng).decode()
    return buffer.getvalue()
