"""Checks the Triton kernels without a GPU. Each family of kernels has a module with `sample` and `cases`."""
