"""A corpus of healthy and faulty ports, generated from seeds.

Nothing here imports driftline. The labels follow from how each fault was planted.
"""
