"""The engine, which compiles graphs to executables: kernel selection, weight packing, buffer reuse and threads."""

from layerserve.engine.engine import Engine, compile_all_kernels
from layerserve.engine.executable import Executable
from layerserve.engine.native_call import NativeCall
from layerserve.engine.profiler import StepProfile
from layerserve.engine.runner import Runner

__all__ = [
    "Engine",
    "Executable",
    "NativeCall",
    "Runner",
    "StepProfile",
    "compile_all_kernels",
]
