"""A corpus of healthy and faulty ONNX ports, generated from seeds, and the score it gives.

Only `score` imports driftline. The labels follow from how each fault was planted.
"""
