"""The ways in which datasets lie on disk or in memory. Each lists what it finds, and `choice` takes the best."""
