"""NumPy's linear algebra on one thread, for small matrices."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock

from threadpoolctl import threadpool_limits

_LIMIT_LOCK = RLock()


@contextmanager
def use_one_blas_thread() -> Iterator[None]:
    """Limits BLAS, as a context or a decorator. The limit is process-wide, so a lock keeps two from interleaving.

    OpenBLAS's threads spin while they wait. On a busy machine a small factorization then takes thirty times as long,
    and after it they take a core from XLA.
    """
    with _LIMIT_LOCK, threadpool_limits(1, "blas"):
        yield
