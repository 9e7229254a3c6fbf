"""Safe file output: atomic writes, exclusive output directories, CSV tables and pickle-free archives."""

import errno
import io
import json
import logging
import os
import re
import shutil
import threading
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from os import PathLike
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from ..errors import InputError

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)

WRITE_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES}
LOAD_ERRORS = (
    *(OSError, ValueError, KeyError, TypeError, EOFError, RuntimeError),
    *(zipfile.BadZipFile, zlib.error),
)
LOCK_FILE_NAME = ".lock"
FORMULA_PREFIX = re.compile(r"\s*[=+\-@]|['\t\r]")
"""Text that a spreadsheet would evaluate. A leading apostrophe is doubled, since the readers remove one."""

_claims: set[tuple[int, Path]] = set()
"""The thread ID and resolved path of each directory that this process has claimed."""


class DirectoryBusyError(InputError):
    """Another process or thread has claimed the output directory."""


def is_file(entry: str | PathLike) -> bool:
    """Return whether `entry` names a file, after `~` is expanded. Any string is accepted."""
    return os.path.isfile(os.path.expanduser(entry))  # noqa: PTH111, PTH113  Path raises on "~unknown".


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Yield a binary file that replaces `path` once it is on disk. A failure leaves `path` unchanged."""
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def check_writable(directory: Path) -> None:
    """Raise `InputError` if `directory` can be neither written nor created."""
    ancestor = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
    if not ancestor.is_dir():
        raise InputError(f"cannot write to {directory}: {ancestor} is not a directory")
    if not os.access(ancestor, os.W_OK | os.X_OK):
        raise InputError(f"cannot write to {directory}: {ancestor} is read-only")


@contextmanager
def translate_write_errors(directory: Path) -> Iterator[None]:
    """Convert a full disk or a denied permission to an `InputError` that names `directory`."""
    try:
        yield
    except OSError as error:
        if error.errno not in WRITE_ERRNOS:
            raise
        raise InputError(f"cannot write to {directory}: {error.strerror}") from error


@contextmanager
def claim_directory(directory: str | PathLike, outputs: Iterable[str] = ()) -> Iterator[Path]:
    """Create an output directory, and exclude other processes and threads from it until the block ends.

    The thread that holds a claim may claim the directory again. Write errors inside the block become
    `InputError`. Directories that the claim created are removed if they are still empty at its end.

    Parameters
    ----------
    directory
        The output directory. `~` is expanded.
    outputs
        Names in `directory` that must not exist yet. They are checked while the lock is held.

    Yields
    ------
    The path of the directory.

    Raises
    ------
    InputError
        If the directory is claimed, is not writable, cannot be locked, or contains one of `outputs`.
    """
    directory = Path(directory).expanduser()
    check_writable(directory)
    claim = threading.get_ident(), directory.resolve()
    with translate_write_errors(directory), ExitStack() as stack:
        if claim not in _claims:
            stack.enter_context(_lock_directory(directory))
            _claims.add(claim)
            stack.callback(_claims.remove, claim)
        for path in (directory / name for name in outputs):
            if os.path.lexists(path):
                raise InputError(f"{path} exists and would be overwritten: choose another --out")
        yield directory


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Hold an OS lock on the directory's lock file. The OS releases it if the process dies."""
    from filelock import FileLock, Timeout

    created = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    lock_path = directory / LOCK_FILE_NAME
    with ExitStack() as stack:
        stack.callback(_remove_paths, created)
        try:
            with warnings.catch_warnings(action="ignore"):  # Without flock, filelock uses a marker file.
                stack.enter_context(FileLock(lock_path).acquire(blocking=False))
        except Timeout as error:
            raise DirectoryBusyError(
                f"another run is writing to {directory}: choose another --out"
            ) from error
        except OSError as error:
            if error.errno in WRITE_ERRNOS:
                raise
            _remove_paths([lock_path] if created else [])
            raise InputError(
                f"cannot lock {directory} ({error.strerror}): choose an --out on a file system with locks"
            ) from error
        stack.callback(_remove_paths, [lock_path])  # filelock detects a lock on an unlinked file.
        yield


def _remove_paths(paths: list[Path]) -> None:
    """Remove files and empty directories. A failure must not mask the error that is being handled."""
    for path in paths:
        with suppress(OSError):
            path.rmdir() if path.is_dir() else path.unlink()


def write_files(
    directory: str | PathLike, contents: Mapping[str, bytes | None], *, backup: bool = True
) -> list[Path]:
    """Write the files of one result, while holding the directory's lock.

    Parameters
    ----------
    directory
        The output directory, which is created if needed.
    contents
        The bytes of each file, by name. None removes the file, which would be from an earlier result.
    backup
        If an existing file would change, first copy all existing ones to a new subdirectory, backup-N.

    Returns
    -------
    The paths of the written files.
    """
    with claim_directory(directory) as path:
        existing = [path / name for name in contents if (path / name).is_file()]
        if backup and any(file.read_bytes() != contents[file.name] for file in existing):
            _back_up_files(existing, path)
        for name, content in contents.items():
            if content is None:
                (path / name).unlink(missing_ok=True)
            else:
                with atomic_write(path / name) as file:
                    file.write(content)
    return [path / name for name, content in contents.items() if content is not None]


def _back_up_files(files: list[Path], directory: Path) -> None:
    backup_directory = next(path for n in count(1) if not os.path.lexists(path := directory / f"backup-{n}"))
    backup_directory.mkdir()
    for file in files:
        shutil.copy(file, backup_directory)
    logger.warning(f"Copied the existing {', '.join(file.name for file in files)} to {backup_directory}")


def write_csv(table: pd.DataFrame, path: Path, **options: Any) -> Path:
    """Write a table atomically, without its index, escaping text that a spreadsheet would evaluate.

    Parameters
    ----------
    table
        The table to write.
    path
        The output file.
    **options
        Passed to `DataFrame.to_csv`.

    Returns
    -------
    `path`.
    """
    with atomic_write(path) as file:
        file.write(encode_csv(table, **options))
    return path


def encode_csv(table: pd.DataFrame, **options: Any) -> bytes:
    """Return the bytes that `write_csv` writes for `table` and `options`."""
    table = table.apply(lambda column: column if column.dtype.kind in "biuf" else column.map(_escape_formula))
    options = {"float_format": "%.4g", "lineterminator": "\n"} | options
    table.rename(columns=_escape_formula).to_csv(buffer := io.BytesIO(), index=False, **options)
    return buffer.getvalue()


def _escape_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and FORMULA_PREFIX.match(value) else value


def write_archive(
    file: str | PathLike | IO[bytes],
    header: Mapping[str, Any],
    arrays: Mapping[str, np.ndarray],
    *,
    format_version: int,
    compress: bool = False,
) -> None:
    """Write arrays and a JSON header as one .npz archive, which loads without pickle.

    Parameters
    ----------
    file
        A path, which is replaced atomically, or an open binary file.
    header
        JSON values. Any other value is stored as its `str`.
    arrays
        The arrays by name. "header" is reserved.
    format_version
        Stored in the header, for `open_archive` to check.
    compress
        Whether to deflate the arrays.
    """
    text = json.dumps({"format_version": format_version, **header}, default=str)
    save = np.savez_compressed if compress else np.savez
    with ExitStack() as stack:
        if isinstance(file, str | PathLike):
            path = Path(file).expanduser()
            stack.enter_context(translate_write_errors(path))
            file = stack.enter_context(atomic_write(path))
        save(file, allow_pickle=False, header=np.frombuffer(text.encode(), np.uint8), **arrays)


@contextmanager
def open_archive(
    path: str | PathLike, description: str, *, max_format_version: int
) -> Iterator[tuple[dict[str, Any], dict[str, np.ndarray]]]:
    """Read an archive of `write_archive`. Decode it inside the block, where an error means a corrupt file.

    Parameters
    ----------
    path
        The archive.
    description
        What the file should be, for error messages, such as "a saved problem".
    max_format_version
        The newest format that the caller can decode.

    Yields
    ------
    The header, which includes "format_version", and the arrays by name.
    """
    if not is_file(path):
        raise InputError(f"{path} is not {description}: no such file")
    try:
        with Path(path).expanduser().open("rb") as file, np.load(file, allow_pickle=False) as archive:
            arrays = dict(archive)
        header = json.loads(arrays.pop("header").tobytes())
        if header["format_version"] <= max_format_version:
            yield header, arrays
            return
    except LOAD_ERRORS as error:
        raise InputError(f"{path} is not {description}, or is corrupt") from error
    raise InputError(
        f"{path} is not {description}, or was saved by a newer genepanel: its format version is"
        f" {header['format_version']}, and this release reads up to {max_format_version}"
    )
