"""Load mutated TensorFlow graphs and Lambda layers in this process, and predict with each one that loads.

Every failure must be a LayerserveError. This is much faster than `fuzzing`, which sends such files to a server.
"""

import collections
import faulthandler
import itertools
import random
import sys
import time
import traceback

from layerserve import Model
from layerserve.errors import LayerserveError
from layerserve.formats import LoadLimits, read_model
from tests.soak import limit_memory, run_command_line
from tests.soak.mutators import mutate_model
from tests.soak.seeds import list_seed_loaders

SEED_DIRECTORY_NAMES = ("graph_containers", "graph_models", "lambdas")
MAX_BYTES = 2**28
TIMEOUT_SECONDS = 120


def iter_mutated_models(directory_names, seed, file_count, duration_seconds, first_index=0, keeps_container=False):
    """Yield (description, inputs, files) for `duration_seconds` or, if that is 0, `file_count` times."""
    loader_groups = list(map(list_seed_loaders, directory_names))
    deadline = time.monotonic() + duration_seconds
    for index in itertools.count(first_index):
        if time.monotonic() > deadline if duration_seconds else index == first_index + file_count:
            return
        rng = random.Random(f"file {seed} {index}")
        model = rng.choice(rng.choice(loader_groups))()
        yield (
            f"{index} of seed {seed}, from {model.name}",
            model.inputs,
            mutate_model(model.files, rng, keeps_container),
        )


def run_soak_test(directory, file_count=10_000, seed=0, duration_seconds=0, first_index=0):
    """Return the count of each outcome. After a crash or a hang, the last line of stderr names the mutation."""
    outcome_counts = collections.Counter()
    failures = {}  # the first one for each line that raised
    slowest_case = (0, "")  # (seconds, description)
    # The HDF5 library can crash on a corrupt container, which only the server's isolated reader survives.
    mutations = iter_mutated_models(SEED_DIRECTORY_NAMES, seed, file_count, duration_seconds, first_index, True)
    for description, inputs, files in mutations:
        print(f"\r{description}\x1b[K", end="", file=sys.stderr, flush=True)
        faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True, file=sys.__stderr__)
        start_time = time.monotonic()
        outcome = "unreadable"
        try:
            spec = read_model(files, LoadLimits(max_bytes=MAX_BYTES))
            outcome = "rejected"
            model = Model(spec, threads=1, max_workspace=MAX_BYTES, max_bytes=MAX_BYTES)
            model.summary_text()
            outcome = "loaded"
            model.predict(inputs if len(inputs) > 1 else inputs[0])
            outcome = "predicted"
        except LayerserveError:
            pass
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            failures.setdefault((frame.filename, frame.lineno), f"{description}\n{traceback.format_exc(-4)}")
        finally:
            faulthandler.cancel_dump_traceback_later()
        outcome_counts[outcome] += 1
        slowest_case = max(slowest_case, (round(time.monotonic() - start_time, 2), description))
    assert not failures, "\n".join([f"{len(failures)} distinct failures", *failures.values()])
    return {"outcome_counts": dict(outcome_counts), "slowest_case": slowest_case}


if __name__ == "__main__":
    limit_memory()
    run_command_line(run_soak_test)
