"""Runs an unedited workload one step at a time: `arm.py ENGINE SCRIPT [ARGS]`.

After each "step" line it prints its peak memory and waits for a line on standard input, so that
several arms can take turns on a quiet machine.
It imports nothing of uncliff, so that it serves any release.
"""

import ast
import builtins
import functools
import importlib
import os
import runpy
import sys
from pathlib import Path


def peak_memory():
    """Gives the peak resident size in bytes."""
    if sys.platform == "win32":
        return importlib.import_module("psutil").Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def compiled(module, **options):
    module.compile(options=options)
    return module


def in_onnx_runtime(module):
    from onnx_arm import InOnnxRuntime

    return InOnnxRuntime(module)


def convert_outermost_modules(convert):
    import torch  # Not at the top: the script may be TensorFlow's.

    call, converted = torch.nn.Module.__call__, {}

    def outermost(module, *args, **kwargs):
        torch.nn.Module.__call__ = call  # The engine must see plain modules.
        try:
            if module not in converted:
                converted[module] = convert(module)
            return converted[module](*args, **kwargs)
        finally:
            torch.nn.Module.__call__ = outermost

    importlib.import_module("torch._dynamo")  # It records the original __call__ when it is imported.

    torch.nn.Module.__call__ = outermost


def run_with_compiled_step(script):
    """Runs a script that has no modules, with the `step_function` of its last loop compiled."""
    tree = ast.parse(Path(script).read_text(encoding="utf-8"))
    tree.body[-1:-1] = ast.parse("step_function = torch.compile(step_function)").body
    exec(compile(tree, script, "exec"), {"__name__": "__main__"})


def pause_after_each_step():
    show = builtins.print

    def pausing(*words, **options):
        if not (words and str(words[0]).startswith("step ")):
            return show(*words, **options)
        show(*words, "peak", peak_memory(), flush=True)
        return sys.stdin.readline() or sys.exit()

    builtins.print = pausing


if __name__ == "__main__":
    engine, sys.argv = sys.argv[1], sys.argv[2:]
    engines = {
        "compile": compiled,
        "freezing": functools.partial(compiled, freezing=True),
        "max-autotune": functools.partial(compiled, freezing=True, max_autotune=True),
        "onnxruntime": in_onnx_runtime,
    }
    if engine in ("freezing", "max-autotune"):
        os.environ["TORCHINDUCTOR_FREEZING"] = "1"  # Dynamo must know of it too.
    if convert := engines.get(engine):
        convert_outermost_modules(convert)
    elif engine == "llama.cpp":
        importlib.import_module("llama_cpp_arm").generate_in_llama_cpp()
    pause_after_each_step()
    if engine == "compile-step":
        run_with_compiled_step(sys.argv[0])
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
