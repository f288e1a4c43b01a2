"""The ways in which datasets lie on disk or in memory.

Each layout lists what it finds, as a sample table. A folder may fit several layouts. Each then offers a `Reading`,
`choice` gathers those, and `ranking` takes the best.
"""
