"""Time each part beside its baseline, and print a Markdown table for each section of docs/speed.md."""

import os
import platform
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import torch
import tyro
from llvmlite.binding import get_host_cpu_name
from pages import publish_passage
from tabulate import tabulate
from timings import agents, clustering, commands, environments, gpu

from genepanel_env.clustering import compile_kernels

SECTIONS = {
    "clustering": clustering.measure_clustering,
    "scanpy": clustering.measure_scanpy,
    "agreement": clustering.measure_agreement,
    "growth": clustering.measure_growth,
    "stages": clustering.measure_stages,
    "pca": clustering.measure_pca,
    "batch": clustering.measure_batch,
    "reward": environments.measure_reward,
    "step": environments.measure_step,
    "update": agents.measure_update,
    "run": commands.measure_runs,
    "compare": commands.measure_compare,
    "commands": commands.measure_commands,
    "startup": commands.measure_startup,
    "compilation": commands.measure_compilation,
    "gpu": gpu.measure_gpu,
}


@dataclass
class Options:
    """Run the speed benchmark. The machine should be otherwise idle."""

    sections: tyro.conf.Positional[tuple[Literal[tuple(SECTIONS)], ...]] = tuple(SECTIONS)
    """The tables to measure."""
    data_directory: Path | None = None
    """The directory of the data sets. Missing ones are downloaded. The default is the user's cache."""
    page: Path | None = None
    """A page such as docs/speed.md, in which to replace the hardware line and each selected table."""


def describe_hardware() -> str:
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("numba", "scikit-learn", "scikit-network", "torch")
    )
    machine = f"{os.cpu_count()} cores ({platform.machine()}, {get_host_cpu_name()}), {platform.system()}"
    return f"{machine}, Python {platform.python_version()}, {packages}."


def main(options: Options) -> None:
    compile_kernels()
    if options.sections != ("gpu",):  # That table has a machine of its own.
        publish_passage("Measured on ", describe_hardware(), options.page)
    for name in options.sections:
        if name == "gpu":
            if not torch.cuda.is_available():
                print("The gpu section is skipped: torch finds no CUDA device.\n")
                continue
            publish_passage(
                "The GPU machine: ", f"{torch.cuda.get_device_name()}, {describe_hardware()}", options.page
            )
        table = tabulate(SECTIONS[name](options.data_directory), "keys", "github", disable_numparse=True)
        publish_passage(f"`python benchmarks/speed.py {name}`\n\n", table, options.page)


if __name__ == "__main__":
    main(tyro.cli(Options))
