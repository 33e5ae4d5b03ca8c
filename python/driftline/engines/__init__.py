"""Engines that are driven from Python: one adapter, and a short file for each."""
