"""A simulated ROCm card, on which all of uncliff's GPU code runs without a GPU.

Its tensors are the CPU's, and its results are real. Its time is not: each operator costs a launch and what the
card's arithmetic, bandwidth and library would take, on a virtual clock. So it tests decisions, and says nothing
of speed. It has no Triton, like ROCm on Windows.

It is a scale model. One byte or FLOP here stands for `SCALE` of them, so tiny tensors take a real layer's time.
"""
