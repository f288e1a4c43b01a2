"""What release 3695c95 gave and stored, for today's code to match."""
