"""Whole scripts as stock, under uncliff and under its peers, taking turns step by step."""

import argparse
import os
import shutil
import tempfile
from pathlib import Path
from statistics import median
from unittest import mock

from turns import diagnose, other_release, parse_arguments, print_header, print_row, take_turns

from uncliff import load_report

COMMANDS = (
    "convnext_train.py",
    "convnext_train.py --dtype float16 --batch 1",
    "audio_train.py",
    "resnet_train.py",
    "resnet_train.py --dtype float16 --batch 2",
    "lstm_train.py",
    "bert_infer.py",
    "bert_infer.py --dtype float16",
    "pix2struct_generate.py",
    "llm_generate.py",
    "small_gpt_train.py",
    "recommender_train.py",
    "picture_generate.py",
    "textcnn_keras.py",
    "textcnn_keras.py --policy mixed_float16",
)
PEERS = ("compile", "freezing", "max-autotune", "onnxruntime", "llama.cpp")
COLUMNS = ("command", "stock, s", "uncliff", "its range", *PEERS, "other", "difference")
COLUMNS += ("memory", "of limit", "verdict", "run's own time, s", "run's memory")
# So that the plan is timed at sizes that it never saw.
OTHER_SIZES = {"llm_generate.py": ["--shortest", "23"], "picture_generate.py": ["--smallest", "208"]}


def can_run(peer, script):
    if peer == "llama.cpp":
        return script.startswith("llm") and shutil.which("llama-bench")
    if peer == "onnxruntime" and script.startswith("llm"):  # It has no bfloat16 products on a CPU.
        return False
    return "keras" not in script and (peer == "compile" or "train" not in script)


def measure(command, folder, args):
    script, *options = (word for word in command.split() if "=" not in word)
    words = [str(args.workloads / script), *options]
    name = "_".join(command.split())
    plan, report_file = folder / f"{name}.plan.json", folder / f"{name}.json"
    wall_seconds, run_peak_bytes = diagnose(words, plan, report_file)
    if not report_file.exists():
        return (f"`{command}`", "`uncliff run` failed")
    report = load_report(report_file)

    setups = {"stock": {}, "uncliff": {"plan": plan}, **other_release(words, folder, name, args)}
    setups |= {peer: {"engine": peer} for peer in args.peers if can_run(peer, script)}
    arms = take_turns([*words, *OTHER_SIZES.get(script, ()), "--steps", str(args.steps)], setups, args)

    stock, ours = arms["stock"], arms["uncliff"]
    if stock.failure or ours.failure:
        return (f"`{command}`", f"stock {stock.failure}, uncliff {ours.failure}")
    stock_seconds = median(stock.steady)

    def ratios(arm):
        """Pairs the same steps, which may differ in size. Sizes become dynamic in the second."""
        pairs = [theirs / own for theirs, own in zip(stock.seconds, arm.seconds, strict=False)]
        return pairs[2:] or pairs[1:]

    def speedup(label):
        arm = arms.get(label)
        return "" if arm is None else arm.failure or f"{median(ratios(arm)):.2f}x"

    values = zip(stock.values, ours.values, strict=False)
    operators = zip(report.profile.operators, report.shares_of_limit, strict=True)
    best_seconds = sum(operator.seconds_per_step * (share or 0) for operator, share in operators)
    share = best_seconds / (report.profile.step.seconds if script in OTHER_SIZES else stock_seconds)
    return (
        f"`{command}`",
        f"{stock_seconds:.2f}",
        speedup("uncliff"),
        f"{min(ratios(ours)):.2f}-{max(ratios(ours)):.2f}",
        *map(speedup, (*PEERS, "other")),
        f"{max(abs(own - theirs) / (abs(theirs) or 1) for theirs, own in values):.0e}",
        f"{ours.peak_bytes / stock.peak_bytes - 1:+.0%}",
        f"{share:.0%} -> {share * median(ratios(ours)):.0%}",
        report.verdict + (f", {report.speedup.median:.2f}x" if report.speedup else ""),
        f"{wall_seconds - report.script_step_seconds:.0f}",
        f"{run_peak_bytes / stock.peak_bytes:.2f}x",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "commands",
        nargs="*",
        default=COMMANDS,
        help="scripts with their arguments, each quoted, perhaps after NAME=value",
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    args = parse_arguments(parser, steps=8, arm_seconds=15)
    print_header(COLUMNS)
    with tempfile.TemporaryDirectory() as folder:
        for command in args.commands:
            with mock.patch.dict(os.environ, (word.split("=") for word in command.split() if "=" in word)):
                print_row(measure(command, args.keep or Path(folder), args))


if __name__ == "__main__":
    main()
