"""Reads the logs of ComfyUI, llama.cpp and Ollama, and the GPU's memory as Task Manager and PyTorch give it."""

from __future__ import annotations

import itertools
import re
from dataclasses import replace
from typing import NamedTuple

from uncliff.doctor.pasted.passage import Passage
from uncliff.model.facts import Facts

_FINISHED_BAR = r"\b(\d{1,4})/\1 \[((?:\d\d?:)?\d\d:\d\d)<00:00"

_MODEL = r"Requested to load (?!Autoencod|\w*VAE)(\w{1,60})"
_MEMORY = r"(?i){}\s(?:GPU\s)?memory(?:\susage)?\W{{1,4}}(\d{{1,3}}[.,]\d)\s?/\s?(\d{{1,3}}[.,]\d)\s?GB"
_PEAK = (
    r"(?i)(?:max|peak)[\s_](?:GPU\s)?(?:memory[\s_](?:allocated|reserved)|(?:allocated|reserved)\smemory)"
    r"(?:\(\))?\W{1,4}(\d{1,6}(?:\.\d{1,6})?)\s?([GM])i?B"
)
_OF_SEVERAL = r"\W{1,3}(?:across|over|summed|in\stotal|total|combined|on\sboth)\b"
_OLLAMA_ROW = r"\b[0-9a-f]{12}\s{1,20}[\d.]{1,6}\sGB\s{1,20}(?:100%\sCPU\b|(\d{1,2})%/\d{1,2}%\sCPU/GPU)"
_SAME_WORK = (
    r"(?i)\b(?:same|identical|unchanged)\s(?:workflow|settings|prompt|graph|job)\b|\bonly\sthe\sseed\b"
    r"|\b(?:second|2nd|subsequent|later|next)\s(?:run|generation|prompt|gen)s?\s(?:\S{1,12}\s){0,5}?(?<!no\s)(?<!not\s)slower"
)
_SLOWER, _NOTICEABLE_SECONDS = 1.8, 10.0


class _Prompt(NamedTuple):
    steps: list[int]  # Of each sampler.
    other_seconds: float  # Outside the samplers.
    loads_model: bool
    citation: str
    sampling_seconds: float
    models: frozenset[str]  # That it asked for.


def read_applications(passage: Passage, facts: Facts) -> None:
    if passage.has("prompt executed"):
        _read_prompts(passage, facts)
    if passage.has("memory"):
        _read_memory(passage, facts)
    for row in passage.reported(_OLLAMA_ROW) if passage.has("% cpu") else ():
        if row[1] is None:
            facts.learn("script device", "cpu", passage.cite(row))
        else:
            facts.learn("share on CPU", row[1], passage.cite(row))
    offloads = (
        list(passage.reported(r"offloaded (\d{1,4})/(\d{1,4}) layers to GPU"))
        if passage.has("offloaded")
        else []
    )
    for last in offloads[-1:]:
        if not int(last[1]):
            facts.learn("script device", "cpu", passage.cite(last))
        elif int(last[1]) < int(last[2]) - 1:  # The output layer is often left out on purpose.
            facts.learn("layers on GPU", f"{last[1]} of {last[2]}", passage.cite(last))


def _read_memory(passage: Passage, facts: Facts) -> None:
    for own, shared in zip(
        *(passage.reported(_MEMORY.format(it)) for it in ("dedicated", "shared")), strict=False
    ):
        used, total, spilled = (float(each.replace(",", ".")) for each in (own[1], own[2], shared[1]))
        # An integrated GPU has little of its own, and some shared memory is always in use for copies.
        if total >= 4 and used > 0.93 * total and spilled >= 1:
            facts.learn("spilled", f"{spilled:g}", passage.cite(own), passage.cite(shared))
    peaks = [
        (float(it[1]) * (1024 if it[2] in "Gg" else 1), passage.cite(it))
        for it in passage.reported(_PEAK)
        if not re.match(_OF_SEVERAL, passage.lowered[it.end() : it.end() + 30])
    ]
    if peaks:
        facts.learn("peak memory", str(max(peaks)[0]), max(peaks)[1])


def _seconds(clock: str) -> float:
    return sum(float(part) * 60.0**place for place, part in enumerate(reversed(clock.split(":"))))


def _read_prompts(passage: Passage, facts: Facts) -> None:
    prompts, start = [], 0
    for end in passage.reported(r"Prompt executed in (?:(\d{1,6}\.\d{1,6}) seconds|(\d\d:\d\d:\d\d))?"):
        start = max(start, passage.text.rfind("got prompt", start, end.start()))
        text = passage.text[start : end.start()]
        # A bar's last line is often printed twice.
        bars = dict.fromkeys(re.findall(_FINISHED_BAR, text))
        if bars and (total := end[1] or end[2]) and passage.unbroken_length(start, len(text)) == len(text):
            sampling = sum(_seconds(clock) for _, clock in bars)
            loads = bool(re.search(_MODEL, text))
            steps, models = [int(bar[0]) for bar in bars], frozenset(re.findall(_MODEL, text))
            prompts.append(
                _Prompt(steps, _seconds(total) - sampling, loads, passage.cite(end), sampling, models)
            )
        start = end.end()
    if prompts:
        facts.learn("prompts", str(len(prompts)), prompts[-1].citation)
    _find_slow_first(prompts, passage, facts)
    _find_slow_later(prompts, passage, facts)


def _find_slow_later(prompts: list[_Prompt], passage: Passage, facts: Facts) -> None:
    """Finds a sampler that is much slower than in the prompt before, with the same steps and no other model."""
    known: set[str] = set()
    whole = replace(passage, text=passage.whole, offset=0)  # The writer's words are often in another section.
    claim = next((it for it in whole.find(_SAME_WORK, 20) if not _is_denied(whole, it.start())), None)
    if len(set(re.findall(r"\b\d{3,4}\s?[x\u00d7]\s?\d{3,4}\b", whole.text))) > 1:
        return  # The pictures differ in size.
    for fast, slow in itertools.pairwise(prompts):
        known |= fast.models
        least = max(_SLOWER * fast.sampling_seconds, fast.sampling_seconds + _NOTICEABLE_SECONDS)
        if (
            slow.steps == fast.steps
            and slow.models <= known
            and fast.sampling_seconds
            and slow.sampling_seconds >= least
        ):
            seconds = " ".join(str(each.sampling_seconds / max(1, sum(each.steps))) for each in (fast, slow))
            facts.learn("slower later", seconds, fast.citation, slow.citation)
            if claim:
                facts.learn("same work", "", whole.cite(claim))
            return


def _is_denied(passage: Passage, start: int) -> bool:
    return bool(re.search(r"(?:not|n't|never)\s(?:\w+\s){0,2}$", passage.lowered[max(0, start - 40) : start]))


def _find_slow_first(prompts: list[_Prompt], passage: Passage, facts: Facts) -> None:
    """Finds a prompt that spends far longer outside its samplers than a later one with the same steps."""
    for place, slow in enumerate(prompts):
        for fast in prompts[place + 1 :]:
            if fast.steps == slow.steps and slow.other_seconds >= max(
                60 if slow.loads_model else 30, 8 * fast.other_seconds
            ):
                facts.learn("slow prompt", str(slow.other_seconds), slow.citation)
                facts.learn("fast prompt", str(max(fast.other_seconds, 0)), fast.citation)
                if slow.loads_model and not re.search(r"(?i)\bdecod(?:e|es|ing)\b", passage.whole):
                    facts.learn("model loaded", "")
                return
