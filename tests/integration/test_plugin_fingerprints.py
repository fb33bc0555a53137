"""The fingerprint of a Python object does not depend on the process that computes it."""

import os
import subprocess
import sys

import torch

from shotcaller.plugins import Plugin

SCRIPT = """
import re
import threading
from dataclasses import dataclass, field

from shotcaller.plugins import Plugin

@dataclass
class Retriever:
    stop_words: set = field(default_factory=lambda: {"a", "an", "the", "of", "to"})
    pattern: re.Pattern = re.compile("[a-z]+")
    lock: object = field(default_factory=threading.Lock)

    def score(self, word):
        return word in {"one", "two", "three", "four"}

print(Plugin.from_value("select", Retriever()).fingerprint)
"""


def test_the_fingerprint_is_the_same_in_every_process():
    fingerprints = {
        subprocess.check_output([sys.executable, "-c", SCRIPT], env=os.environ | {"PYTHONHASHSEED": hash_seed})
        for hash_seed in ("1", "2")
    }
    assert len(fingerprints) == 1


def test_the_fingerprint_follows_the_weights_of_a_model():
    def compute_fingerprint(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(128, 128))
        return Plugin.from_value("encoder", lambda inputs: model(inputs)).fingerprint

    assert compute_fingerprint(0) == compute_fingerprint(0)
    assert compute_fingerprint(0) != compute_fingerprint(1)
