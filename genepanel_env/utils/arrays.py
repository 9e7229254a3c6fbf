"""Conversions of cluster labels, and control of BLAS threads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
from scipy import sparse
from threadpoolctl import ThreadpoolController

_BLAS_LOCK = threading.Lock()


def relabel_by_size(labels: np.ndarray) -> np.ndarray:
    """Return `labels` renumbered from 0 as int32, in order of decreasing cluster size."""
    _, codes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return np.argsort(np.argsort(-sizes, kind="stable"))[codes].astype(np.int32)


def encode_one_hot(labels: np.ndarray) -> sparse.csr_array:
    """Return the float32 indicator matrix of integer `labels`, of shape `(n_cells, n_clusters)`."""
    return sparse.csr_array((np.ones(len(labels), np.float32), labels, np.arange(len(labels) + 1)))


@contextmanager
def use_one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread. Also a decorator. Calls may nest and overlap.

    Sums then do not depend on the core count, and no idle BLAS thread spins beside those of `thread_map`.
    """
    if not _BLAS_LOCK.acquire(blocking=False):  # The holder has set the limit, and will restore it.
        yield
        return
    try:
        with _get_blas_controller().limit(limits=1):
            yield
    finally:
        _BLAS_LOCK.release()


@cache
def _get_blas_controller() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  A controller finds only the loaded libraries, and SciPy has its own.

    return ThreadpoolController().select(user_api="blas")
