"""Reads the code that the script can still reach, to tell a prelude from the job itself."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from uncliff.inprocess.user_code import is_outside_framework, is_users, outward_from

# Names that code uses when it trains.
_TRAINING = {"backward", "optim", "fit", "fit_one_cycle", "fine_tune", "Trainer", "Seq2SeqTrainer", "trainer"}
# A library's functions within which evaluation is a prelude.
_TRAINING_CALLS = {"fit", "_fit_impl", "_inner_training_loop"}
_MODELS = {
    *(
        "Module",
        "Sequential",
        "Linear",
        "Conv1d",
        "Conv2d",
        "Conv3d",
        "Embedding",
        "LSTM",
        "eval",
        "parameters",
    ),
    *("from_pretrained", "create_model", "load_state_dict", "pipeline", "models", "hub", "keras", "generate"),
}
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "JUMP_ABSOLUTE")
_DEEPEST_CALL = 3


def training_lies_ahead(frame: FrameType | None) -> bool:
    """Says whether a script that has only evaluated so far is on its way to training."""
    return _lies_ahead(frame, _TRAINING)


def model_lies_ahead(frame: FrameType | None) -> bool:
    """Says whether a script that has built no model so far is on its way to one."""
    return _lies_ahead(frame, _MODELS)


def unfreezing_lies_ahead(frame: FrameType | None) -> bool:
    """Says whether a script is on its way to call an `unfreeze` method, as fastai's `fine_tune` is."""
    for each in outward_from(frame):
        names = names_ahead(each) if is_outside_framework(each.f_code.co_filename) else set()
        if "unfreeze" in names:
            variables = {**each.f_globals, **each.f_locals}
            if any(hasattr(type(variables.get(name)), "unfreeze") for name in names):
                return True
    return False


def _lies_ahead(frame: FrameType | None, signs: set[str]) -> bool:
    while frame is not None:
        if frame.f_code.co_name in _TRAINING_CALLS:
            return True
        if is_users(frame.f_code.co_filename) and signs & names_ahead(frame, variables=False):
            return True
        frame = frame.f_back
    return False


def names_ahead(frame: FrameType, *, variables: bool = True) -> set[str]:
    """Gives the names that a frame may yet use, also in the user's functions. `variables` adds local ones."""
    return _with_functions(set(_names_ahead(frame, variables)), frame.f_globals, _DEEPEST_CALL)


def _with_functions(names: set[str], namespace: dict[str, Any], depth: int) -> set[str]:
    functions = (each for name in names if depth and type(each := namespace.get(name)) is FunctionType)
    return names.union(
        *(
            _with_functions(set(_names_in(each.__code__)), each.__globals__, depth - 1)
            for each in functions
            if is_users(each.__code__.co_filename)
        )
    )


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _names_ahead(frame: FrameType, variables: bool) -> Iterator[str]:
    instructions = list(dis.get_instructions(frame.f_code))
    index_at = {each.offset: index for index, each in enumerate(instructions)}
    pending = [max(index for offset, index in index_at.items() if offset <= max(frame.f_lasti, 0))]
    seen = set()
    while pending:
        if (index := pending.pop()) in seen or index >= len(instructions):
            continue
        seen.add(index)
        instruction = instructions[index]
        if instruction.opcode in dis.hasname:
            yield instruction.argval
        elif variables and instruction.opcode in (*dis.haslocal, *dis.hasfree):
            yield from instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
        elif isinstance(instruction.argval, CodeType):  # A function that is yet to be defined.
            yield from _names_in(instruction.argval)
        if instruction.opcode in (*dis.hasjrel, *dis.hasjabs):
            pending.append(index_at[instruction.argval])
        if instruction.opname not in (*_ENDS, *_ALWAYS_JUMPS):
            pending.append(index + 1)
