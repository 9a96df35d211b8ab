"""The C++ kernels, as Python sees them."""
