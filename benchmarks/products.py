"""Times large float32 products on stock, and on uncliff's kernel with and without pairing, in turn."""

import argparse
import contextlib
import ctypes
import itertools
from functools import partial

import torch
from depthwise import median_seconds
from turns import print_header, print_row

from uncliff.pytorch.kernels.cpu import library, pool
from uncliff.pytorch.kernels.cpu.matrix_product import matmul
from uncliff.pytorch.kernels.cpu.peak import peak_flops_per_second

# Rows, columns and depth, and which factors are stored transposed.
PRODUCTS = {
    "BERT's first MLP layer": (128, 3072, 768, False, True),
    "ConvNeXt's first MLP layer": (784, 1536, 384, False, True),
    "Its input gradient": (784, 384, 1536, False, False),
    "Its weight gradient": (1536, 384, 784, True, False),
    "A small GPT's projection": (1024, 384, 128, False, True),
    "An LSTM's input projection": (288, 4608, 1152, False, True),
}
WEIGHTS_BYTES = 128 << 20  # More than a cache holds, as in a model.


def random_matrix(rows, columns, transposed):
    return torch.randn(columns, rows).T if transposed else torch.randn(rows, columns)


def native(pairs, left, right):
    library.current().handle.uncliff_assume_idle_adders(ctypes.c_int64(pairs))
    return matmul(left, right)


def measure(rows, columns, depth, left_transposed, right_transposed, rounds):
    left = random_matrix(rows, depth, left_transposed)
    rights = [
        random_matrix(depth, columns, right_transposed) for _ in range(WEIGHTS_BYTES // 4 // depth // columns)
    ]
    arms, next_right = (
        (torch.mm, partial(native, False), partial(native, True)),
        itertools.cycle(rights).__next__,
    )
    seconds = median_seconds([lambda arm=arm: arm(left, next_right()) for arm in arms], rounds)
    exact = left.double() @ rights[0].double()
    stock_error, _, paired_error = ((arm(left, rights[0]) - exact).norm() for arm in arms)
    rates = (f"{2e-9 * rows * columns * depth / each:.0f}" for each in seconds)
    return (*rates, f"{paired_error / stock_error:.1f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()
    if reason := library.unavailable_reason():
        parser.error(reason)
    print(f"Multiply-adds alone reach {peak_flops_per_second() / 1e9:.0f} GFLOP/s.\n")
    print_header(("product", "sizes", "stock, GFLOP/s", "unpaired", "paired", "error against stock's"))
    with contextlib.ExitStack() as undo:
        pool.pool_memory(undo)  # So that no arm pays for new pages.
        for name, product in PRODUCTS.items():
            print_row((name, "x".join(map(str, product[:3])), *measure(*product, args.rounds)))


if __name__ == "__main__":
    main()
