"""3x3 convolution by Winograd's method, on uncliff's own CPU kernels."""

from uncliff.pytorch.candidates.candidate import Candidate
from uncliff.pytorch.kernels.cpu import winograd_kernel

CANDIDATES = (
    Candidate(
        name="native-winograd",
        title="native Winograd convolution",
        reason="the direct method does four times the multiplications that a 3x3 layer needs",
        build=winograd_kernel,
    ),
)
