"""Sections that time whole processes: commands and startup."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata
import numpy as np
from library_stack import cluster_with_libraries

from genepanel_env.data.registry import DATASETS, fetch_dataset, load_dataset
from genepanel_env.envs import generate_problem

from .measure import Row, format_number, format_ratio, load_panel, time_interleaved

TRAIN_SCRIPT = str(Path(__file__).parents[2] / "train.py")
RUN_DATASETS = ("pbmc3k", "zheng_pbmc_facs", "litvinukova_heart")
COMPARE_SOURCES = (("han_bladder_2100", 1), ("pbmc3k", 10))  # With the number of copies.
PILOT_DATASET = "spatial_merfish_hypothalamus"
BASE_PANEL_SIZE = 5000
STARTUP_REPEATS = 3

# A child's peak memory starts at its parent's, so the parent must be a small process.
PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""
COMMAND_SCRIPT = "import sys; from genepanel_agents.cli import main; sys.exit(main())"
SELECT_SCRIPT = """
import sys, anndata, genepanel_agents
genepanel_agents.select_genes(anndata.read_h5ad(sys.argv[1]), size=50)
"""
MAKE_SCRIPT = "import gymnasium; env = gymnasium.make('genepanel_env:genepanel/AssayPanel-v0', data={})"


def measure_runs(data_directory: Path | None) -> Iterator[Row]:
    _run_command("train", "--size", "20")  # The demo run compiles any kernel that is not cached.
    for name in RUN_DATASETS:
        path, scaled = str(fetch_dataset(name, data_directory)), load_panel(data_directory, name)
        [clustering_ms] = time_interleaved(partial(cluster_with_libraries, scaled), seconds=3)
        with TemporaryDirectory() as directory:
            base_path = Path(directory, "base.txt")
            base_path.write_text("\n".join(_sample_base_panel(data_directory, name)), "utf-8")
            options = [("--size", "50"), ("--size", "300"), ("--base-panel", str(base_path), "--add", "100")]
            (small, large, add_on), peaks = np.transpose(
                [_run_command("train", path, *arguments) for arguments in options]
            )
        yield {
            "data": name,
            "cells": f"{len(scaled):,}",
            "50 genes, s": format_number(small),
            "in library clusterings": f"{1000 * small / clustering_ms:.0f}",
            "300 genes, s": f"{format_number(large)} ({format_ratio(large / small)})",
            "100 add-ons, s": f"{format_number(add_on)} ({format_ratio(add_on / small)})",
            "peak memory, GiB": format_number(peaks.max() / 2**30),
        }


def _sample_base_panel(data_directory: Path | None, name: str) -> list[str]:
    """Return a random sample of the genes that are detected in at least ten cells."""
    data = load_dataset(name, data_directory)
    genes = data.var_names[np.ravel((data.X > 0).sum(axis=0)) >= 10]
    return np.random.default_rng(0).choice(genes, BASE_PANEL_SIZE, replace=False).tolist()


def measure_compare(data_directory: Path | None) -> Iterator[Row]:
    for name, copy_count in COMPARE_SOURCES:
        with TemporaryDirectory() as directory:
            cell_count = _write_copies(name, copy_count, data_directory, path := f"{directory}/cells.h5ad")
            train, compare = (
                _run_command(command, path, "--size", "50")[0] for command in ("train", "compare")
            )
        yield {
            "cells": f"{cell_count:,}",
            "`train`, s": format_number(train),
            "`compare`, s": format_number(compare),
            "ratio": format_ratio(compare / train),
        }


def measure_commands(data_directory: Path | None) -> Iterator[Row]:
    usual, large = (_measure_each_command(data_directory, copy_count) for copy_count in (1, 10))
    for name, (seconds, peak) in usual.items():
        large_seconds, large_peak = large[name]
        yield {
            "command": name,
            "usual size, s": format_number(seconds),
            "ten times, s": f"{format_number(large_seconds)} ({format_ratio(large_seconds / seconds)})",
            "usual size, GiB": format_number(peak / 2**30),
            "ten times, GiB": format_number(large_peak / 2**30),
        }


def _measure_each_command(data_directory: Path | None, copy_count: int) -> dict[str, tuple[float, int]]:
    """Return each command's wall seconds and peak bytes, on `copy_count` copies of the cells."""
    reference = str(fetch_dataset("pbmc3k", data_directory))
    pilot_reference = str(fetch_dataset(DATASETS[PILOT_DATASET].reference, data_directory))
    with TemporaryDirectory() as directory:
        cells, pilot, run = (f"{directory}/{name}" for name in ("cells.h5ad", "pilot.h5ad", "run"))
        _write_copies("pbmc3k", copy_count, data_directory, cells)
        _write_copies(PILOT_DATASET, copy_count, data_directory, pilot)
        panel, labels = f"{run}/panel.csv", ("--labels", "cell_type")
        return {
            "`train`": _measure_process(COMMAND_SCRIPT, "train", cells, "--size", "50", "--out", run),
            "`train --pilot`": _run_command("train", pilot_reference, "--size", "50", "--pilot", pilot),
            "`select_genes`": _measure_process(SELECT_SCRIPT, cells),
            "`report DIR`": _measure_process(COMMAND_SCRIPT, "report", run),
            "`report --panel`": _run_command("report", "--data", cells, "--panel", panel),
            "`evaluate`": _run_command("evaluate", cells, panel, *labels),
            "`annotate`": _run_command("annotate", reference, cells, "--panel", panel, *labels),
        }


def _write_copies(name: str, copy_count: int, data_directory: Path | None, path: str) -> int:
    """Write copies of a data set, each thinned to 80% if there are several, and return the cell count."""
    data = anndata.concat([load_dataset(name, data_directory)] * copy_count, index_unique="-", merge="first")
    if copy_count > 1:
        data.X.data = np.random.default_rng(0).binomial(data.X.data, 0.8)
    data.write_h5ad(path)
    return len(data)


def _run_command(*arguments: str) -> tuple[float, int]:
    """Measure a `genepanel` command, with a temporary directory as `--out`."""
    with TemporaryDirectory() as directory:
        return _measure_process(COMMAND_SCRIPT, *arguments, "--out", f"{directory}/output")


def _measure_process(script: str, *arguments: str) -> tuple[float, int]:
    """Return the wall seconds and the peak resident bytes of `script` in a new interpreter."""
    seconds, output = _run_python("-c", PEAK_MEMORY_SCRIPT, sys.executable, "-c", script, *arguments)
    return seconds, int(output)


def measure_startup(data_directory: Path | None) -> Iterator[Row]:
    with TemporaryDirectory() as directory:
        generate_problem().save(problem_path := f"{directory}/problem.npz")
        make_saved = MAKE_SCRIPT.format(repr(problem_path))
        make_generated = "from genepanel_env.envs import generate_problem; " + MAKE_SCRIPT.format(
            "generate_problem()"
        )
        tasks = {
            "`train.py --help`": (TRAIN_SCRIPT, "--help"),
            "`gymnasium.make` on a saved problem": ("-c", make_saved),
            "`gymnasium.make` on a generated problem": ("-c", make_generated),
            "`gymnasium.make` on a saved problem, `reset` and one `step`": (
                "-c",
                f"{make_saved}; env.reset(seed=0); env.step(env.action_space.sample())",
            ),
        }
        for name, arguments in tasks.items():
            seconds = np.median([_run_python(*arguments)[0] for _ in range(STARTUP_REPEATS)])
            yield {"task": name, "seconds": format_number(seconds)}


def measure_compilation(data_directory: Path | None) -> Iterator[Row]:
    with TemporaryDirectory() as directory:
        train = partial(
            _run_python, TRAIN_SCRIPT, "--size", "50", "--out", NUMBA_CACHE_DIR=f"{directory}/cache"
        )
        for name in ("empty", "filled"):
            yield {"kernel cache": name, "demo run, s": format_number(train(f"{directory}/{name}")[0])}


def _run_python(*arguments: str, **variables: str) -> tuple[float, str]:
    """Return the wall seconds and the standard output of a new interpreter."""
    start = time.perf_counter()
    process = subprocess.run(
        [sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True
    )
    if process.returncode:
        raise SystemExit(process.stderr)
    return time.perf_counter() - start, process.stdout
