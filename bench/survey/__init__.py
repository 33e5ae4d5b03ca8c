"""Runs real writers over models that we did not design, and grades `check` on what they write."""
