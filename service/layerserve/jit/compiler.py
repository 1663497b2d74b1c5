"""Decorators that compile Python functions to machine code, on first use and through the disk cache."""

import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar, cast

import numba
from llvmlite.binding import ffi
from numba import types
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock

from layerserve.jit.cache import DiskCache, deferred_loads
from layerserve.jit.simd import NUMBA_TYPES

KernelFunction: TypeAlias = Callable[..., int]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_HELPER_OPTIONS = {**_OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
# Each callback returns a kernel, the variants of a template, or an entry point.
_kernel_registry: list[Callable[[], Iterable["CompiledFunction"]]] = []


def _create_disk_cache(function: Callable[..., Any], name: str) -> DiskCache:
    function.__qualname__ = name  # the symbol name, which must differ between variants
    return DiskCache(Path(inspect.getfile(function)).parent, name)


class CompiledFunction(ABC):
    """A function with one signature, which is compiled or loaded from the disk cache on first use."""

    # A server sets this to a callable that compiles a function to the disk cache in another process.
    fill_cache: ClassVar[Callable[["CompiledFunction"], None] | None] = None

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function = function
        self.name = name
        self._compiled: Any = None  # the numba object that owns the machine code

    def load_code(self) -> Any:
        """Return the numba object of the machine code. Only the first call takes a lock."""
        if self._compiled is None:
            if CompiledFunction.fill_cache and not self.is_cached():
                CompiledFunction.fill_cache(self)
            with global_compiler_lock:
                if self._compiled is None:
                    deferred_loads.discard(self.load_code)
                    self._compiled = self._compile_code(_create_disk_cache(self.function, self.name))
        return self._compiled

    def is_cached(self) -> bool:
        return DiskCache(Path(inspect.getfile(self.function)).parent, self.name).has_overload(self._get_signature())

    def precompile(self) -> None:
        """Ensure that the first use waits for no compilation. Code that is in the disk cache is not loaded yet."""
        if self._compiled is not None or self.load_code in deferred_loads:
            return
        if self.is_cached():
            deferred_loads.add(self.load_code)
        else:
            self.load_code()

    @abstractmethod
    def _get_signature(self) -> Any:
        """Return the signature in the form that numba passes to the disk cache."""

    @abstractmethod
    def _compile_code(self, disk_cache: DiskCache) -> Any: ...


class Kernel(CompiledFunction):
    """A function that compiled code calls by address. Its parameters are `int` or pointers, and it returns an `int`.

    A kernel that runs as a step of a command buffer takes the task index and the scratch pointer as its first two
    parameters, and returns 0 or an error status.
    """

    def __init__(self, function: KernelFunction, name: str) -> None:
        super().__init__(function, name)
        self.parameters = inspect.get_annotations(function)
        del self.parameters["return"]

    @property
    def address(self) -> int:
        """The address of the machine code. The first access compiles it or loads it from the disk cache."""
        return int(self.load_code().address)

    def _get_signature(self) -> Any:
        return types.int64(*[NUMBA_TYPES[annotation] for annotation in self.parameters.values()])

    def _compile_code(self, disk_cache: DiskCache) -> Any:
        signature = self._get_signature()
        c_function: Any = CFunc(self.function, (signature.args, types.int64), locals={}, options=dict(_OPTIONS))
        c_function._cache = disk_cache
        c_function.compile()
        return c_function


class EntryPoint(CompiledFunction, Generic[_Function]):
    """The getter of a function that is compiled for calls from Python."""

    def __init__(self, function: _Function, signature: str, nogil: bool) -> None:
        super().__init__(function, f"{function.__name__}_nogil" if nogil else function.__name__)
        self._signature = signature
        self._nogil = nogil
        self._entry_point: _Function | None = None

    def __call__(self) -> _Function:
        if self._entry_point is None:
            (result,) = self.load_code().overloads.values()
            self._entry_point = cast(_Function, result.entry_point)
        return self._entry_point

    def _get_signature(self) -> str:
        return self._signature

    def _compile_code(self, disk_cache: DiskCache) -> Any:
        dispatcher = numba.njit(nogil=self._nogil, no_cfunc_wrapper=True, **_OPTIONS)(self.function)
        dispatcher._cache = disk_cache
        dispatcher.compile(self._signature)
        return dispatcher


def kernel(function: KernelFunction) -> Kernel:
    """Define and register a kernel that has no compile-time parameters."""
    instance = Kernel(function, function.__name__)
    _kernel_registry.append(lambda: [instance])
    return instance


def kernel_template(
    name: str, variants: Iterable[tuple[Any, ...]]
) -> Callable[[Callable[..., KernelFunction]], Callable[..., Kernel]]:
    """Decorate a factory that builds a kernel function from compile-time arguments.

    The decorated function returns a cached `Kernel`, whose name is `name` followed by the arguments.
    `variants` lists every argument tuple in use, for `list_registered_functions`.
    """
    declared_variants = list(variants)

    def register_template(factory: Callable[..., KernelFunction]) -> Callable[..., Kernel]:
        kernels: dict[tuple[Any, ...], Kernel] = {}

        def get_variant(*arguments: Any) -> Kernel:
            if arguments not in kernels:
                assert arguments in declared_variants, f"{name}{arguments} is not listed in `variants`"
                # If threads race, `setdefault` gives all of them the same object.
                kernels.setdefault(arguments, Kernel(factory(*arguments), "_".join(map(str, (name, *arguments)))))
            return kernels[arguments]

        _kernel_registry.append(lambda: [get_variant(*arguments) for arguments in declared_variants])
        return get_variant

    return register_template


def jit_helper(function: _Function) -> _Function:
    """Compile a function with loops or branches that only compiled code calls."""
    return cast(_Function, numba.njit(**_HELPER_OPTIONS)(function))


def jit_inline(function: _Function) -> _Function:
    """Compile a helper that numba inlines before type inference, so that the tiles it handles stay in registers."""
    return cast(_Function, numba.njit(inline="always", **_OPTIONS)(function))


def jit_force_inline(function: _Function) -> _Function:
    """Compile a helper that LLVM inlines into every caller, whatever its size."""
    return cast(_Function, numba.njit(forceinline=True, **_HELPER_OPTIONS)(function))


def jit_dispatcher(function: _Function) -> _Function:
    """Compile a function that Python calls with arrays or bytes, once per signature. It releases the GIL."""
    dispatcher = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    dispatcher._cache = _create_disk_cache(function, function.__name__)
    return cast(_Function, dispatcher)


def define_entry_point(function: _Function, signature: str, *, nogil: bool) -> EntryPoint[_Function]:
    """Return a getter for `function`, compiled for calls from Python.

    The calls bypass numba's type dispatch, so the arguments must have exactly the numba types in `signature`.
    """
    entry_point = EntryPoint(function, signature, nogil)
    _kernel_registry.append(lambda: [entry_point])
    return entry_point


def list_registered_functions() -> list[CompiledFunction]:
    """Return every kernel and entry point of the modules imported so far."""
    return [function for list_functions in _kernel_registry for function in list_functions()]


if hasattr(os, "register_at_fork"):
    # A fork waits for a compilation in another thread: the child could not use LLVM in its intermediate state.
    # The `before` hooks run in reverse order, so numba's lock is acquired first, as in a compilation.
    for _lock in (ffi.lib._lock._lock, global_compiler_lock):
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
