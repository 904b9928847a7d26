import importlib.util
import os
import shutil
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The opening of Lewis Carroll's "Alice's Adventures in Wonderland" (1865, public domain).
PROSE = (
    "Alice was beginning to get very tired of sitting by her sister on the bank, and of having "
    "nothing to do: once or twice she had peeped into the book her sister was reading, but it had "
    "no pictures or conversations in it, 'and what is the use of a book,' thought Alice 'without "
    "pictures or conversations?' So she was considering in her own mind (as well as she could, for "
    "the hot day made her feel very sleepy and stupid), whether the pleasure of making a "
    "daisy-chain would be worth the trouble of getting up and picking the daisies, when suddenly a "
    "White Rabbit with pink eyes ran close by her."
)


def lacking(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(what)


def require(program):
    return shutil.which(program) or lacking(f"{program} is not installed")


def require_module(name):
    if not importlib.util.find_spec(name):
        lacking(f"{name} is not installed")


def eventually(condition, seconds=30):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value
