"""Turns an arrangement, a seed and an epoch into steps. Its functions are pure, and do no I/O."""
