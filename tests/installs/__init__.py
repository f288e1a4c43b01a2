"""Checks of the installed package, which .ci/run makes in clean environments. pytest does not collect them."""
