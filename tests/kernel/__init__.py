"""The kernel's tests in C, and the files that they and the Python tests start from."""
