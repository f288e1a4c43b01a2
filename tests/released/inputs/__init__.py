"""Writes the datasets that the programs read. Only today's code runs this."""
