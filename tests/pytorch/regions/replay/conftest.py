from tests.pytorch.kernels.cpu.conftest import instruction_set, native_kernels  # noqa: F401
