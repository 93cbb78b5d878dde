"""The compiler options, and a kernel cache that is safe on shared file systems."""

import fcntl
import hashlib
import logging
import os
import pickle
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
import platformdirs
from numba.core import event
from numba.core.caching import UserProvidedCacheLocator
from numba.core.registry import CPUDispatcher, cpu_target

from ngvmc_cli.backends.cpu.kernels.linking import HelperCompiler, KernelCompiler

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels never allocate, so they need no reference counts. "contract" fuses multiply-adds and keeps NaN.
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}, "_nrt": False, "no_cfunc_wrapper": True}
_HELPER_OPTIONS = _OPTIONS | {"no_cpython_wrapper": True, "pipeline_class": HelperCompiler}

to_signed_index = cast(Callable[[int], int], np.intp)  # one type for indices: numba compiles a routine anew for each


def inline(function: Function) -> Function:
    """Decorate a short function that is inlined into each compiled caller."""
    return cast(Function, numba.njit(forceinline=True, **_HELPER_OPTIONS)(function))


def routine(function: Function) -> Function:
    """Decorate a function that is never inlined, and called only from compiled code."""
    return cast(Function, numba.njit(**_HELPER_OPTIONS)(function))


def kernel(function: Function) -> Function:
    """Decorate an entry point from Python: it is cached on disk and releases the GIL."""
    dispatcher = numba.njit(nogil=True, pipeline_class=KernelCompiler, **_OPTIONS)(function)
    dispatcher.compile = _wrap_compile_with_cache(dispatcher)
    return cast(Function, dispatcher)


def register_compile_callback(callback: Callable[[], None]) -> None:
    """Call back once, when a kernel is not in the cache and compilation starts."""
    pending_callbacks = [callback]

    class FirstCompilation(event.Listener):
        def on_start(self, _: object) -> None:
            if pending_callbacks:
                pending_callbacks.pop()()

        def on_end(self, _: object) -> None:
            pass

    event.register("numba:compile", FirstCompilation())


def hash_sources(directory: Path) -> str:
    """A digest of the relative path and the content of every Python file under `directory`."""
    digest = hashlib.sha256()
    for source in sorted(directory.rglob("*.py")):
        digest.update(repr((source.relative_to(directory).as_posix(), source.read_bytes())).encode())
    return digest.hexdigest()


@cache
def get_cache_directory() -> Path:
    """One directory for each version of the kernels and each CPU: numba alone misses changes in a callee's file."""
    key = numba.__version__, cpu_target.target_context.codegen().magic_tuple(), hash_sources(Path(__file__).parent)
    root = Path(os.environ.get("NGVMC_CACHE_DIR") or platformdirs.user_cache_dir("ngvmc"))
    return root / hashlib.sha256(repr(key).encode()).hexdigest()[:16]


class CacheLocator(UserProvidedCacheLocator):
    """Omits the source's path from the cache path, so that all installations of one version share their kernels."""

    @classmethod
    def get_suitable_cache_subpath(cls, py_file: str) -> str:
        return ""

    @classmethod
    def from_function(cls, py_func: Any, py_file: str) -> Any:
        locator = cls(py_func, py_file)
        locator.ensure_cache_path()  # the base class hides this OSError
        return locator


def _wrap_compile_with_cache(dispatcher: CPUDispatcher) -> Callable[[Any], Any]:
    """Load or compile each signature in its own directory. If the cache cannot be used, compile in memory."""
    compile_signature = dispatcher.compile

    def compile_cached(signature: Any, directory: Path) -> Any:
        directory.mkdir(parents=True, exist_ok=True)
        settings = {"CACHE_DIR": str(directory), "CACHE_LOCATOR_CLASSES": f"{__name__}.CacheLocator"}
        with _hold_optional_flock(directory.with_suffix(".lock")), _override_numba_config(**settings):
            dispatcher.enable_caching()
            try:
                return compile_signature(signature)
            except (EOFError, pickle.UnpicklingError):
                shutil.rmtree(directory)
                return compile_signature(signature)

    def compile_once(signature: Any) -> Any:
        name = f"{dispatcher.__name__}-{hashlib.sha256(repr(signature).encode()).hexdigest()[:16]}"
        try:
            return compile_cached(signature, get_cache_directory() / name)
        except OSError as error:  # a full quota, or a home directory that compute nodes mount read-only
            _warn_cache_unwritable(error.strerror)
        with _override_numba_config():
            dispatcher._cache.disable()
            return compile_signature(signature)  # returns at once if only saving the result failed

    return compile_once


@contextmanager
def _override_numba_config(**settings: Any) -> Iterator[None]:
    """Hold numba's compiler lock with `settings` applied to `numba.config`, then restore the old values."""
    with numba.core.compiler_lock.global_compiler_lock:
        previous = {name: getattr(numba.config, name) for name in settings}
        vars(numba.config).update(settings)
        try:
            yield
        finally:
            vars(numba.config).update(previous)


@contextmanager
def _hold_optional_flock(lock_path: Path) -> Iterator[None]:
    """Let one process compile while the others wait for its result.

    Where flock fails, each process compiles. That is safe: they write the same entry, and numba renames it into place.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            fcntl.flock(stack.enter_context(lock_path.open("ab")), fcntl.LOCK_EX)
        yield


@cache
def _warn_cache_unwritable(cause: str | None) -> None:
    logging.getLogger(__name__).warning(
        f"Warning: cannot write the kernel cache {get_cache_directory().parent} ({cause}), so each run compiles again; "
        "set NGVMC_CACHE_DIR to a writable directory"
    )
