"""How often the diagnosis names the true cause of a generated miss.

    python benchmarks/diagnosis.py [--misses 100] [--seed 0]

The causes take turns. A frame in which the object is reported despite its fault is no miss, and is counted apart.
"""

import itertools
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import typer

from waldo_ros import Cause, Estimator
from waldo_ros.io.mesh_export import write_ply
from waldo_ros.synthetic.faulty_frames import generate_faulty_frame, generate_mug
from waldo_ros.synthetic.shapes import SHAPE_GENERATORS, generate_assembly

CAUSES = [cause for cause in Cause if cause not in (Cause.LOW_CONFIDENCE, Cause.DIFFERENT_PART)]


def main(misses: int = 100, seed: int = 0) -> None:
    rng, directory = np.random.default_rng(seed), tempfile.TemporaryDirectory()
    generators = [*SHAPE_GENERATORS, generate_assembly, generate_mug]
    meshes = {f"{generate.__name__[9:]}_{k}": generate(rng) for k, generate in enumerate(generators)}
    for name, mesh in meshes.items():
        write_ply(Path(directory.name, f"{name}.ply"), mesh)
    estimator = Estimator(directory.name)
    models, outcomes, reported, seconds = estimator.objects, Counter(), Counter(), []
    for index, cause in enumerate(itertools.cycle(CAUSES)):
        if outcomes.total() == misses:
            break
        names = [name for name in meshes if name.startswith("mug") == (cause == Cause.AMBIGUOUS_ROTATION)]
        name = str(rng.choice([name for name in names if meshes[name].textures or cause != Cause.WRONG_TEXTURE]))
        frame = generate_faulty_frame(meshes[name], cause, 1000 * seed + index)
        estimator = Estimator.from_models({name: models[name]}, estimator.config)
        start = time.perf_counter()
        detections, diagnoses = estimator.diagnose(frame)
        if detections:
            reported[cause.value] += 1
            print(f"{index}: {cause.value}, but {name} is reported at {detections[0].confidence:.2f}", flush=True)
            continue
        seconds.append(time.perf_counter() - start)
        outcomes[cause, diagnoses[0].cause == cause] += 1
        if diagnoses[0].cause != cause:
            print(f"{index}: {cause.value}, but {diagnoses[0]}", flush=True)
    for cause in CAUSES:
        print(f"{cause.value}: {outcomes[cause, True]} of {outcomes[cause, True] + outcomes[cause, False]}")
    print(f"{sum(outcomes[cause, True] for cause in CAUSES)} of {misses} are right, in {np.mean(seconds):.1f} s each")
    print("reported despite the fault:", dict(reported))


if __name__ == "__main__":
    typer.run(main)
