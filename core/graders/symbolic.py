"""Symbolic comparison by math-verify.

Its timeouts are signals, which work only in a main thread and cannot interrupt one huge power. So it runs in a
subprocess, which exits when a comparison takes too long.
"""

import atexit
import faulthandler
import json
import math
import re
import subprocess
import sys
import threading
from dataclasses import replace
from functools import cache
from typing import Any

from shotcaller.errors import ShotcallerError
from shotcaller.graders.latex import convert_to_latex

TIMEOUT_SECONDS = 5
MAX_EXPRESSION_LENGTH = 2000
MIN_UNSCALED_MAGNITUDE = 1e-3  # math-verify rounds to six decimals, so smaller numbers are scaled up first
LITERAL_PATTERNS = (r"[a-z]{4,}", r"\d\d?:[0-5]\d", r"\w+_\d+")

_verifier_lock = threading.Lock()


def is_equivalent(answer: str, gold: str) -> bool:
    """Return whether the LaTeX expressions `answer` and `gold` are equal. A timeout counts as unequal."""
    if answer.split() == gold.split():
        return True
    if len(answer) > MAX_EXPRESSION_LENGTH:
        return False
    # math-verify would multiply the letters of a word, divide a time, and ignore a base.
    texts = [re.sub(r"\\(?:text|!)|[{}\s]", "", text).casefold() for text in (answer, gold)]
    if any(all(re.fullmatch(pattern, text) for text in texts) for pattern in LITERAL_PATTERNS):
        return texts[0] == texts[1]
    request = json.dumps([convert_to_latex(answer), convert_to_latex(gold), TIMEOUT_SECONDS])
    with _verifier_lock:
        process = _start_verifier()
        assert process.stdout
        print(request, file=process.stdin, flush=True)
        response = process.stdout.readline()
        if not response:  # the subprocess timed out and exited, so the next comparison starts another
            process.wait()
            _start_verifier.cache_clear()
        return response.strip() == "True"


@cache
def _start_verifier() -> subprocess.Popen[str]:
    script = f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as module; module.serve_requests()"
    command = [sys.executable, "-P", "-c", script]
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )
    atexit.register(process.communicate)
    assert process.stdout
    if not process.stdout.readline():
        raise ShotcallerError("math-verify does not start: `python -c 'import math_verify'` shows why.")
    return process


def serve_requests() -> None:
    """Answer each comparison on standard input with a line on standard output."""
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

    latex_config = LatexExtractionConfig()
    normalization_config = replace(latex_config.normalization_config, units=False)
    configs = [replace(latex_config, normalization_config=normalization_config), ExprExtractionConfig()]
    print("ready", flush=True)
    for request in sys.stdin:
        answer_text, gold_text, timeout = json.loads(request)
        faulthandler.dump_traceback_later(2 * timeout, exit=True)  # needs neither a signal nor the interpreter
        gold = parse(f"$\\boxed{{{gold_text}}}$", configs, parsing_timeout=timeout)
        answer = parse(f"$\\boxed{{{answer_text}}}$", configs, parsing_timeout=timeout)
        scale = _get_scale(gold)
        if scale and answer and getattr(answer[0], "is_number", False):
            gold = [(gold[0] * scale).evalf()]
            answer = [(answer[0] * scale).evalf()]
        is_equal = verify(gold, answer, allow_set_relation_comp=True, timeout_seconds=timeout)
        faulthandler.cancel_dump_traceback_later()
        print(is_equal, flush=True)


def _get_scale(parsed: list[Any]) -> int | None:
    """Return the power of ten that brings a small, non-zero number to about 1. Return None for any other value."""
    try:
        magnitude = abs(float(parsed[0]))
    except LookupError, TypeError, ValueError, ArithmeticError:
        return None
    return 10 ** -math.floor(math.log10(magnitude)) if 0 < magnitude < MIN_UNSCALED_MAGNITUDE else None
