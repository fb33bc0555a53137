"""A user's grader that hangs or crashes fails only its own grade, in any thread."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.servers import wait_until

from shotcaller.data.example import Example
from shotcaller.graders.registry import create_grader

QUERY = Example(0, "question", "4", record_json="{}")
TIMEOUT = 0.3
TIMEOUT_ERROR = "the grader timed out after 0.3 s (`grader_timeout`)"
GRADER_SOURCE = """
import os, re, signal, sqlite3, subprocess, sys, time

def score_answer(output, row):
    exec(output)
    return True
"""
HANGING_STATEMENTS = {
    "sleep": "import time; time.sleep(1000)",
    "loop": "while True: pass",
    "retries": "import time\nwhile True:\n    try: time.sleep(0.01)\n    except Exception: pass",
}
BACKTRACKING = "import re; re.match('(a+)+$', 'a' * 99 + 'b')"
ENDLESS_QUERY = "WITH RECURSIVE t(n) AS (SELECT 1 UNION ALL SELECT n FROM t) SELECT count(*) FROM t"


def execute_output(output, row):
    exec(output)
    return True


def grade_in_thread(grader, output):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(grader.grade_output, output, QUERY).result()


@pytest.fixture
def file_grader(tmp_path):
    (tmp_path / "scoring.py").write_text(GRADER_SOURCE)
    return create_grader("scoring.py:score_answer", tmp_path).with_timeout(TIMEOUT)


@pytest.mark.parametrize("statement", [*HANGING_STATEMENTS.values(), BACKTRACKING], ids=[*HANGING_STATEMENTS, "regex"])
def test_a_function_times_out_in_the_main_thread(statement):
    previous_handler = signal.getsignal(signal.SIGALRM)
    grader = create_grader(execute_output).with_timeout(TIMEOUT)
    assert grader.grade_output(statement, QUERY).error == TIMEOUT_ERROR
    assert grader.grade_output("import signal; signal.signal(signal.SIGALRM, signal.SIG_IGN)", QUERY).is_correct
    assert signal.getsignal(signal.SIGALRM) == previous_handler


@pytest.mark.parametrize("name", HANGING_STATEMENTS)
def test_a_function_times_out_in_another_thread(name):
    previous_threads = set(threading.enumerate())
    grader = create_grader(execute_output).with_timeout(TIMEOUT)
    assert grade_in_thread(grader, HANGING_STATEMENTS[name]).error == TIMEOUT_ERROR
    assert grade_in_thread(grader, "pass").is_correct
    if name == "sleep":
        assert all(thread.daemon for thread in set(threading.enumerate()) - previous_threads)
    else:
        assert wait_until(lambda: set(threading.enumerate()) <= previous_threads, timeout=10)


def test_a_function_that_catches_the_timeout_gets_no_score():
    def score_answer(output, row):
        try:
            time.sleep(1000)
        except BaseException:
            return True

    grade = create_grader(score_answer).with_timeout(TIMEOUT).grade_output("4", QUERY)
    assert (grade.score, grade.error) == (0, TIMEOUT_ERROR)


@pytest.mark.parametrize(
    ("statement", "expected_error"),
    [
        (BACKTRACKING, TIMEOUT_ERROR),
        (f"sqlite3.connect(':memory:').execute('{ENDLESS_QUERY}')", TIMEOUT_ERROR),
        ("os._exit(3)", "the grader failed (its process ended with exit code 3)"),
        ("print('text'); raise KeyError('key')", "the grader failed (KeyError: 'key')"),
    ],
    ids=["regex", "sqlite", "crash", "exception"],
)
def test_a_file_fails_one_grade_and_then_works_again(file_grader, statement, expected_error):
    assert grade_in_thread(file_grader, statement).error == expected_error
    assert file_grader.with_timeout(60).grade_output("signal.signal(signal.SIGALRM, print)", QUERY).is_correct


def test_a_timeout_kills_the_programs_that_a_file_started(file_grader, tmp_path):
    pid_path = tmp_path / "pid"
    statement = f"child = subprocess.Popen(['sleep', '1000']); open('{pid_path}', 'w').write(str(child.pid))"
    assert file_grader.with_timeout(60).grade_output(statement, QUERY).is_correct
    child = psutil.Process(int(pid_path.read_text()))
    assert file_grader.grade_output("time.sleep(1000)", QUERY).error == TIMEOUT_ERROR
    assert wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE, timeout=10)
