"""What earlier releases gave and stored, for today's code to match.

A release runs a copy of this package. So only `inputs` may import the rest of the tests, and the programs use nothing
but public names.
"""
