"""Scores driftline on the ports of `testkit.corpus`."""
