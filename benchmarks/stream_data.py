"""Three synthetic data sets of streams. Each is a folder with the subfolders train, valid and test."""

import subprocess
from pathlib import Path

import numpy as np

from pcformer.data.readers.lines import read_lines

SPLITS = "train", "valid", "test"
FRAMES = 65
SIDE = 16
VOICES = "en-us", "en-gb", "en-us+f3", "en-gb+m3"


def ball(count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """A soft ball that crosses a 16 x 16 image at 0.5 to 1.5 pixels a frame, and bounces off the walls."""
    room, angle = SIDE - 4, rng.uniform(0, 2 * np.pi, (count, 1))
    velocity = rng.uniform(0.5, 1.5, (count, 1, 1)) * np.stack([np.cos(angle), np.sin(angle)], -1)
    unfolded = rng.uniform(0, room, (count, 1, 2)) + velocity * np.arange(FRAMES)[:, None]
    centre = 1.5 + room - np.abs(unfolded % (2 * room) - room)
    profile = np.exp(-((np.arange(SIDE) - centre[..., None]) ** 2) / (2 * 1.5**2))
    return {"video": (255 * profile[:, :, 0, :, None] * profile[:, :, 1, None, :]).round().astype(np.uint8)}


def pendulum(count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """A damped pendulum under random torques. The state is (cos, sin, angular velocity); action t follows state t."""
    angle, speed, step = rng.uniform(-np.pi, np.pi, count), rng.uniform(-2, 2, count), 0.1
    actions, states = rng.uniform(-2, 2, (count, FRAMES)), []
    for torque in actions.T:
        states.append(np.stack([np.cos(angle), np.sin(angle), speed], -1))
        speed = speed + step * (-9.81 * np.sin(angle) - 0.1 * speed + 3 * torque)
        angle = angle + step * speed
    return {"state": np.stack(states, 1).astype(np.float32), "action": actions[..., None].astype(np.float32)}


def write_simulation(folder: Path, name: str) -> None:
    simulate = {"ball": ball, "pendulum": pendulum}[name]
    for seed, (split, count) in enumerate(zip(SPLITS, (512, 64, 64), strict=True)):
        (folder / split).mkdir(parents=True)
        np.savez_compressed(folder / split / "sequences.npz", **simulate(count, np.random.default_rng(seed)))


def write_speech(folder: Path, text: Path) -> None:
    """Different lines of the text, each spoken by espeak-ng in a random voice, speed and pitch."""
    rng = np.random.default_rng(0)
    sentences = iter(rng.permutation(sorted({line for line in read_lines(text) if 25 <= len(line) <= 60})))
    for split, count in zip(SPLITS, (200, 32, 32), strict=True):
        (folder / split).mkdir(parents=True)
        for number in range(count):
            voice = ["-v", rng.choice(VOICES), "-s", str(rng.integers(150, 200)), "-p", str(rng.integers(35, 65))]
            command = ["espeak-ng", *voice, "-z", "-w", folder / split / f"{number:03}.wav"]
            subprocess.run(command, input=next(sentences).encode(), check=True)
