"""One class for each kind of batch entry. `field.py` has the interface."""
