"""Describes matrix products, and the linear layer where a device has an operator for it."""

from __future__ import annotations

from uncliff.operators.family import Axis, Family, Structure, axes_of, by, elements
from uncliff.operators.problem import Problem

GENERAL_PRODUCT = (
    "general_bmm"  # TensorFlow's. Its operands are flattened, and its options hold their shapes.
)
# The rank of each one's factors, and whether a term comes before them.
_FORMS = {"mm": (2, 0), "addmm": (2, 1), "bmm": (3, 0), "baddbmm": (3, 1), GENERAL_PRODUCT: (3, 0)}
PRODUCTS = tuple(_FORMS)
ACTIVATED_PRODUCT = "_addmm_activation"  # With ReLU or GELU. PyTorch's own encoder layer calls it.


def _product(problem: Problem) -> Structure | None:
    form = _FORMS.get("addmm" if problem.operator == ACTIVATED_PRODUCT else problem.operator)
    if form is None:
        return _linear(problem)
    rank, terms = form
    left, right = problem.operand(terms), problem.operand(terms + 1)
    if not len(left.shape) == len(right.shape) == rank or left.shape[-1] != right.shape[-2]:
        return None
    *batch, rows, inner = axes_of(left)
    columns = Axis(right.shape[-1])
    result = (*batch, rows, columns)
    # A term that is one row stays so when the rows grow from one.
    term = zip(problem.operand(0).shape[::-1], result[::-1], strict=False)
    added = tuple(axis if size > 1 else Axis(1) for size, axis in term)[::-1]
    fixed = problem.operator == GENERAL_PRODUCT
    return Structure(
        [*[added] * terms, (*batch, rows, inner), (*batch, inner, columns)],
        [result],
        free=() if fixed else (*batch, rows, inner, columns),
        independent=() if fixed else result,
        strides="contiguous",
        flops=2 * left.elements * columns.size,
        title="batched matrix product" if batch else "",
        shapes=f"{by(left.shape)} by {by(right.shape)}",
    )


def _linear(problem: Problem) -> Structure:
    backward = problem.operator == "linear_backward"
    input = axes_of(problem.operand(0))
    features = Axis(problem.operand(1 + backward).shape[0])
    weight, result = (features, input[-1]), (*input[:-1], features)
    products = sum(problem.numbers("output_mask")[:2]) if backward else 1
    return Structure(
        [input, result, weight] if backward else [input, weight, (features,)],
        [input, weight, (features,)] if backward else [result],
        independent=input[:-1],
        strides="unknown",
        flops=2 * products * elements(input) * features.size,
        title="linear layer",
        shapes=f"{by(problem.operand(0).shape)} to {features.size} features",
    )


MATRIX_PRODUCT = Family(
    "matrix product",
    f"{' '.join(PRODUCTS)} {ACTIVATED_PRODUCT} linear",
    "linear_backward",
    _product,
    aliases="""addbmm mv addmv _scaled_mm _int_mm _grouped_mm _scaled_grouped_mm
        mkldnn_linear mkldnn_linear_backward mkldnn::_linear_pointwise""",
    kernels=r"cijk_|gemm|gemv|matmul|^nvjet|wvsplitk|splitkreduce|^triton_tem_fused.*mm",
)
FAMILIES = (MATRIX_PRODUCT,)
