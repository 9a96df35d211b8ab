"""Speech with a known text, spoken by espeak-ng."""

import io
import re
import shutil
import subprocess

import numpy as np
import soundfile
from scipy.signal import resample_poly

from hw_plugin import Refusal

RATE = 16_000
SENTENCES = [
    "The morning train was late again because snow had covered the line during the night.",
    "She opened the window and listened to the children playing in the garden below.",
    "Most people in the village believe that the old bridge should be replaced next year.",
    "After dinner we walked along the river and talked about our plans for the summer.",
    "The doctor told him to drink more water and to sleep for at least eight hours.",
    "Nobody could remember where the key to the small green door had been hidden.",
    "Prices at the market have been rising quickly since the beginning of the winter.",
    "My brother is learning to play the piano although he has very little free time.",
    "The teacher asked every student to write a short story about a family holiday.",
    "A strong wind from the mountains brought down several trees beside the main road.",
]


def speak(text: str, voice: str = "en-us") -> np.ndarray:
    if not shutil.which("espeak-ng"):
        raise Refusal("Making speech needs espeak-ng on the PATH. Debian has it.")
    spoken = subprocess.check_output(["espeak-ng", "-v", voice, "-s", "150", "--stdout", text])
    samples, rate = soundfile.read(io.BytesIO(spoken))
    return resample_poly(samples, RATE, rate)


def wav(samples: np.ndarray) -> bytes:
    soundfile.write(file := io.BytesIO(), samples, RATE, format="WAV")
    return file.getvalue()


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def word_errors(said: str, heard: str) -> int:
    """Returns the edit distance in words, ignoring case and punctuation."""
    found = words(heard)
    costs = list(range(len(found) + 1))
    for row, word in enumerate(words(said), 1):
        above, costs = costs, [row]
        for column, other in enumerate(found):
            costs.append(min(above[column] + (word != other), above[column + 1] + 1, costs[-1] + 1))
    return costs[-1]
