"""Programs of native kernels, whose sizes and addresses are filled in at each call."""
