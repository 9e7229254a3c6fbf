"""One run, from the input files to a directory of results."""

import logging
import platform
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import asdict, fields, replace
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from genepanel_env import InputError, Problem, prepare
from genepanel_env.data.sources import read_labels, resolve_source_paths
from genepanel_env.report.export import build_order
from genepanel_env.settings import AssaySettings, ProblemSettings, format_option
from genepanel_env.utils.files import claim_directory
from genepanel_env.utils.torch_utils import check_device

from ..settings import PRESETS, Settings
from .callbacks import EvaluationCallback
from .checkpoint import Checkpoint, History
from .directory import (
    OUTPUT_NAMES,
    RUNS_DIRECTORY,
    RunDirectory,
    claim_numbered_directory,
    list_numbered_directories,
)
from .event_writer import EventWriter
from .fingerprint import FILE_SETTINGS, Fingerprint, Record, format_value, is_saved_problem
from .options import RunOptions
from .reporting import Results
from .seeds import repeat_with_seeds

if TYPE_CHECKING:
    from ..trainer import Trainer

logger = logging.getLogger(__name__)

PACKAGES = "genepanel", "anndata", "gymnasium", "numba", "numpy", "pandas", "scikit-learn", "scipy", "torch"
SAVED_PROBLEM_OVERRIDES = "size", "add", "seed", *(field.name for field in fields(AssaySettings))
"""The problem settings that also apply to the training, and so can be set for a saved problem."""


def train(
    data: str | PathLike | Sequence[str | PathLike] | None = None,
    settings: Settings | None = None,
    options: RunOptions | None = None,
    *,
    command: str | None = None,
) -> RunDirectory:
    """Select a panel and write a run directory, as `genepanel train` does.

    Ctrl-C during training saves the current panel, and then raises `KeyboardInterrupt`.

    Parameters
    ----------
    data
        One or several paths of expression data, or the .npz file of a saved problem. If None, the demo
        data or, for a resumed `options.out`, its stored input.
    settings
        The run's settings. A resumed run keeps its stored settings, and raises `InputError` if one differs
        that was passed by name to `Settings` or `preset_settings`, or that is not at its default.
    options
        The output directory, and the other options that do not affect the panel.
    command
        The command line to show in run.json and in the report.

    Returns
    -------
    The run directory.
    """
    settings, options = settings or Settings(), options or RunOptions()
    check_device(settings.device)
    paths = _resolve_paths(data, options)
    fingerprint = Fingerprint.from_settings(paths, settings)
    saved_problem = None
    if is_saved_problem(paths):
        saved_problem, fingerprint = _load_saved_problem(fingerprint, options)
    with _claim_run_directory(fingerprint, options) as path:
        directory = RunDirectory(path)
        if directory.record_file.exists():
            record, settings = _open_stored_run(directory, fingerprint, options)
        else:
            record, settings = _create_record(directory, fingerprint, command), fingerprint.settings
        replace(settings, seed=settings.seed + options.seeds - 1)  # Validates the last seed.
        _Run(directory, paths, settings, options, record, saved_problem).complete()
        if options.seeds > 1:
            repeat_with_seeds(train, directory, paths, settings, options)
    return directory


def _resolve_paths(data: str | PathLike | Sequence[str | PathLike] | None, options: RunOptions) -> list[Path]:
    if data is not None:
        return resolve_source_paths(data)
    if options.resume and options.out and (directory := RunDirectory(options.out)).record_file.exists():
        return [Path(path) for path in directory.read_record()["input"]["paths"]]
    return []


def _load_saved_problem(fingerprint: Fingerprint, options: RunOptions) -> tuple[Problem, Fingerprint]:
    """The problem, and the fingerprint with its settings. Only `SAVED_PROBLEM_OVERRIDES` may differ."""
    path, settings = fingerprint.paths[0], fingerprint.settings
    problem = Problem.load(path)
    if options.score_labels is not None:
        raise InputError(f"--score-labels needs per-cell columns, but {path} is a saved problem")
    stored_values = {
        field.name: getattr(problem.settings, field.name)
        for field in fields(ProblemSettings)
        if field.name != "scheduler"
    }
    for name in sorted(stored_values.keys() & fingerprint.given_names):
        value = getattr(settings, name)
        is_from_preset = name not in settings.explicit_names and any(
            getattr(preset, name) == value for preset in PRESETS.values()
        )
        if name in SAVED_PROBLEM_OVERRIDES:
            stored_values[name] = value
        elif value != stored_values[name] and not is_from_preset:
            raise InputError(
                f"{format_option(name)} {format_value(value)} cannot change the saved"
                f" problem {path}, where it is {format_value(stored_values[name])}: train on the data instead"
            )
    return problem, replace(fingerprint, settings=replace(settings, **stored_values))


def _claim_run_directory(fingerprint: Fingerprint, options: RunOptions) -> AbstractContextManager[Path]:
    paths = fingerprint.paths
    name = paths[0].resolve().name.lstrip(".").partition(".")[0] if paths else "demo"
    directory = options.out or (_find_run_to_resume(name, fingerprint) if options.resume else None)
    location = Path(directory or RUNS_DIRECTORY).expanduser()
    for path in (Path(source).expanduser() for source in (*paths, fingerprint.settings.pilot) if source):
        if location.resolve().is_relative_to(path.resolve()):
            raise InputError(f"{location} is inside the input {path}: choose another --out")
    return claim_directory(directory) if directory else claim_numbered_directory(name)


def _find_run_to_resume(name: str, fingerprint: Fingerprint) -> Path | None:
    """The closest and then latest runs/NAME-N of the same command, or else the latest unfinished one."""
    directories = map(RunDirectory, list_numbered_directories(name).values())
    records = {each.path: each.read_record() for each in directories if each.record_file.exists()}
    if matches := [path for path, record in records.items() if fingerprint.is_same_command(record)]:
        return min(matches, key=lambda path: len(fingerprint.find_differences(records[path])))
    return next((path for path, record in records.items() if record["status"] != "finished"), None)


def _create_record(directory: RunDirectory, fingerprint: Fingerprint, command: str | None) -> Record:
    with claim_directory(directory.path, OUTPUT_NAMES):
        versions = {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}
        return {
            "status": "unfinished",
            "command": command,
            "timings": {},
            **fingerprint.record,
            "versions": versions,
        }


def _open_stored_run(
    directory: RunDirectory, fingerprint: Fingerprint, options: RunOptions
) -> tuple[Record, Settings]:
    """The record and the settings to resume with."""
    if not options.resume:
        raise InputError(
            f"{directory.path} already holds a run: choose another --out, or add --resume to continue it"
        )
    record = directory.read_record()
    settings, conflicts = fingerprint.restore_settings(record), fingerprint.describe_conflicts(record)
    reads_files = options.seeds > 1 or options.score_labels or not directory.problem_file.exists()
    if not conflicts and reads_files and not is_saved_problem(fingerprint.paths):
        conflicts = Fingerprint(fingerprint.paths, settings, FILE_SETTINGS).describe_conflicts(record)
    if conflicts:
        raise InputError(f"cannot resume {directory.path}: {'; '.join(conflicts)}")
    if names := fingerprint.find_differences(record):
        values = (f"{format_option(name)} {format_value(getattr(settings, name))}" for name in names)
        logger.info(f"Using the stored settings of {directory.path}: {', '.join(values)}")
    return record, settings


class _Run:
    """The stages of a run. Each is on disk before the next begins, and a resumed run skips those."""

    def __init__(
        self,
        directory: RunDirectory,
        paths: list[Path],
        settings: Settings,
        options: RunOptions,
        record: Record,
        saved_problem: Problem | None,
    ) -> None:
        self.directory, self.paths, self.settings, self.options = directory, paths, settings, options
        self.record, self.saved_problem = record, saved_problem

    def complete(self) -> None:
        directory, score_column = self.directory, self.options.score_labels
        has_outputs = directory.panel_file.exists() and directory.report_file.exists()
        if self.record["status"] == "finished" and has_outputs:
            logger.info(f"{directory.path} has already finished")
            self._update_record(resumed_from_step=self.record["steps_done"])
            return
        labels = None
        if score_column is not None:  # Read first, so that a wrong name fails before the preparation.
            labels = read_labels(self.paths or None, replace(self.settings, labels=score_column))
        trainer, history = self._create_trainer()
        with _defer_interrupt() as interrupted:
            with self._measure_time("train"):
                self._take_steps(
                    trainer, history, EvaluationCallback(trainer, self.options, labels), interrupted
                )
                checkpoint = self._save_checkpoint(trainer, history)
            results = self._export_panel(trainer, checkpoint)
        if interrupted.is_set():
            raise KeyboardInterrupt(
                f"{directory.panel_file} holds the panel after {checkpoint.step} of {self.settings.steps}"
                " steps. Add --resume to finish the run."
            )
        with self._measure_time("report"):
            self._write_report(results)
        self._update_record()

    def _create_trainer(self) -> tuple[Trainer, History]:
        """Nothing is written until the trainer exists, so that invalid input leaves no run directory."""
        directory, history, state_dict = self.directory, History(), None
        is_prepared = directory.problem_file.exists()
        with self._measure_time("prepare"):
            problem = Problem.load(directory.problem_file) if is_prepared else self._prepare_problem()
        from ..trainer import Trainer  # Imports torch, so invalid input is rejected first.

        if is_prepared and directory.training_file.exists():
            checkpoint = Checkpoint.load(directory.training_file, self.settings.steps)
            history, state_dict = checkpoint.history, checkpoint.trainer
            logger.info(f"Resuming {directory.path} from step {checkpoint.step} of {self.settings.steps}")
        with self._measure_time("train"):
            trainer = Trainer(problem, self.settings, state_dict=state_dict)
        self._update_record(
            resumed_from_step=trainer.steps_done if self.options.resume else None,
            data=problem.summary | {"candidates": problem.n_candidates},
        )
        if not is_prepared:
            directory.training_file.unlink(missing_ok=True)  # It belongs to a problem that was deleted.
            directory.problem_file.parent.mkdir(exist_ok=True)
            problem.save(directory.problem_file)
        return trainer, history

    def _prepare_problem(self) -> Problem:
        if (problem := self.saved_problem) is None:
            return prepare(self.paths or None, self.settings)
        return replace(
            problem, settings=replace(problem.settings, size=self.settings.size, add=self.settings.add)
        )

    def _take_steps(
        self, trainer: Trainer, history: History, evaluate: EvaluationCallback, interrupted: threading.Event
    ) -> None:
        options, last_save_time = self.options, time.monotonic()
        with (
            closing(
                EventWriter(self.directory.tensorboard_directory, _get_hyperparameters(trainer))
            ) as writer,
            tqdm(
                desc="Training",
                total=self.settings.steps,
                initial=trainer.steps_done,
                unit="step",
                disable=options.quiet,
            ) as progress,
        ):
            for step, (metrics, wall_time) in enumerate(zip(history.metrics, history.times, strict=True), 1):
                writer.add_metrics(step, metrics, wall_time)
            for metrics in trainer.train():
                history.metrics.append(metrics | evaluate())
                history.times.append(time.time())
                writer.add_metrics(trainer.steps_done, history.metrics[-1], history.times[-1])
                progress.set_postfix_str(f"reward {metrics['charts/reward']:.3f}", refresh=False)
                progress.update()
                if interrupted.is_set():
                    break
                if time.monotonic() - last_save_time >= options.checkpoint_seconds:
                    self._save_checkpoint(trainer, history)
                    last_save_time = time.monotonic()
            if trainer.is_finished:
                writer.mark_finished()
                progress.total = trainer.steps_done  # Fewer than `steps` if the policy converged.

    def _save_checkpoint(self, trainer: Trainer, history: History) -> Checkpoint:
        checkpoint = Checkpoint.from_trainer(trainer, history)
        checkpoint.save(self.directory.training_file)
        return checkpoint

    def _export_panel(self, trainer: Trainer, checkpoint: Checkpoint) -> Results:
        with self._measure_time("export"):
            results = Results(trainer.problem, checkpoint, self.settings)
            results.export_panel(self.directory, backup=self.record["status"] == "finished")
        self._update_record(
            status="finished" if checkpoint.is_finished else "unfinished",
            steps_done=checkpoint.step,
            reward_calls=trainer.reward_calls,
            size=len(results.table),
            order_size=len(build_order(trainer.problem, results.table)),
            estimate=results.estimate,
        )
        return results

    def _write_report(self, results: Results) -> None:
        try:
            results.write_report(self.directory, self.record["command"])
        except Exception as error:  # The panel is already saved, so the run succeeds.
            logger.warning(
                f"The panel is saved, but its report failed ({type(error).__name__}: {error})."
                f" Retry with `genepanel report {self.directory.path}`."
            )

    def _update_record(self, **entries: Any) -> None:
        self.record |= entries
        self.directory.write_record(self.record)

    @contextmanager
    def _measure_time(self, stage: str) -> Iterator[None]:
        start, timings = time.perf_counter(), self.record["timings"]
        yield
        timings[stage] = round(timings.get(stage, 0) + time.perf_counter() - start, 3)


def _get_hyperparameters(trainer: Trainer) -> dict[str, Any]:
    """All settings, with the values that were resolved from the problem or detected in the input."""
    summary = trainer.problem.summary
    inputs = {
        name: [each[name] for each in summary.get("inputs", [])] for name in ("name", "layer", "genes_in")
    }
    return {
        **asdict(trainer.settings),
        **asdict(trainer.settings.reward),
        "data": inputs["name"],
        "layer": inputs["layer"],
        "genes_in": inputs["genes_in"],
        "scale": summary.get("scale"),
        "candidates": trainer.problem.n_candidates,
    }


@contextmanager
def _defer_interrupt() -> Iterator[threading.Event]:
    """Make Ctrl-C set an event, since a trainer that is interrupted during an update cannot be resumed."""
    interrupted = threading.Event()
    if threading.current_thread() is not threading.main_thread():  # Only the main thread receives signals.
        yield interrupted
        return
    previous_handler = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous_handler)
