"""A made-up picture and sound, as files."""

import wave
from pathlib import Path

import numpy as np
from PIL import Image


def picture(path: Path, width: int = 150, height: int = 100, seed: int = 0) -> Path:
    """Not square, with detail at every scale and a different level in each channel, so that every
    way of preprocessing it wrongly shows."""
    random = np.random.default_rng(seed)
    levels = np.full((height, width, 3), (30.0, 0.0, -30.0))
    for cells, weight in ((3, 0.45), (9, 0.3), (27, 0.15), (81, 0.1)):
        layer = Image.fromarray(random.integers(0, 256, (cells, cells, 3), dtype=np.uint8))
        levels += weight * np.asarray(layer.resize((width, height), Image.Resampling.BICUBIC))
    Image.fromarray(levels.clip(0, 255).astype(np.uint8)).save(path)
    return path


def sound(path: Path, seconds: float = 1.5, rate: int = 16000, seed: int = 0) -> Path:
    """A wavering voiced tone over faint noise, as 16-bit mono PCM."""
    time = np.arange(int(seconds * rate)) / rate
    phase = 2 * np.pi * np.cumsum(150 + 40 * np.sin(4 * time + seed)) / rate
    tone = sum(np.sin(k * phase) / k for k in range(1, 16)) * np.sin(7 * time) ** 2
    samples = 0.2 * tone + 0.01 * np.random.default_rng(seed).standard_normal(len(time))
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())
    return path
