"""Sources and settings -> a feed of batches. `build.py` is the only place where the parts are put together."""
