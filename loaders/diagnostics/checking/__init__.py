"""The inside of `check`: what a dataset holds, and what a loader would make of it."""
