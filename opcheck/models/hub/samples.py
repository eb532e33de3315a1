"""Sentences, pictures and sounds that are like real ones, and need no download."""

import numpy as np
from numpy.typing import NDArray

TEXTS = (
    "The ferry to Oslo left at 9:40, although the storm had not quite passed.",
    "Maria asked why the bridge was closed.",
    "Nobody could say when it would open again, so they walked along the river and back.",
)
QUESTIONS = ("When did the ferry leave?", "What was closed?", "Where did they walk?")


def picture(number: int) -> NDArray[np.uint8]:
    """Shapes with edges on a lit, grainy ground. Each has other proportions."""
    random = np.random.default_rng(number)
    height, width = 240 + 40 * number, 320 - 24 * number
    down, across = np.mgrid[:height, :width] / height
    image = random.uniform(60, 160, 3) + 70 * np.stack([down, across, -down], -1)
    for _ in range(12):
        y, x, size = random.uniform((0, 0, 0.04), (1, 1.3, 0.25))
        inside = np.abs(down - y) ** (power := random.choice([2, 8])) + np.abs(across - x) ** power
        image[inside < size**power] = random.uniform(0, 255, 3)
    noisy: NDArray[np.float64] = image + random.normal(0, 6, image.shape)
    return noisy.clip(0, 255).astype(np.uint8)


def sound(number: int, rate: int) -> NDArray[np.float32]:
    """Syllables of a voice whose pitch glides, over a little hiss. Each has another length."""
    time = np.arange(int(rate * (1 + number / 4))) / rate
    phase = 2 * np.pi * np.cumsum(120 + 40 * number + 25 * np.sin(5 * time)) / rate
    voice = sum(np.sin(k * phase) * (1 + np.sin(k + 7 * time)) / k for k in range(1, 20))
    hiss = np.random.default_rng(number).normal(0, 0.003, time.shape)
    return np.asarray(0.1 * voice * np.sin(4 * np.pi * time) ** 2 + hiss, np.float32)
