"""Progress bars on standard error."""

import sys
import threading

from tqdm import tqdm

from shotcaller.execution.stage import Stage

BAR_FORMAT = "{l_bar}{bar:30}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"
TERMINAL_REFRESH_SECONDS = 0.1
LOG_FILE_REFRESH_SECONDS = 30


class ProgressBar(tqdm):
    """A bar whose note, if it has one, is shown until it first advances."""

    monitor_interval = 0  # no monitor thread

    def set_position(self, position: int) -> None:
        """Show that `position` rows are done."""
        if position != self.n and not self.disable:
            self.set_postfix_str("", refresh=False)
            self.update(position - self.n)


# tqdm's default lock is a semaphore, for which multiprocessing starts a tracker process that warns after a kill.
ProgressBar.set_lock(threading.RLock())


def create_progress_bar(
    title: str, total: int, initial: int = 0, note: str = "", *, is_visible: bool = True
) -> ProgressBar:
    """Return a bar called `title` at `initial` of `total` rows, which prints nothing unless `is_visible` is true."""
    if is_visible:
        tqdm.set_lock(ProgressBar.get_lock())  # for the bars of libraries, such as the one for loading weights
    is_terminal = is_visible and sys.stderr.isatty()
    return ProgressBar(
        desc=f"{title:<8}",
        total=total,
        initial=initial,
        postfix=note,
        bar_format=BAR_FORMAT,
        mininterval=TERMINAL_REFRESH_SECONDS if is_terminal else LOG_FILE_REFRESH_SECONDS,
        miniters=1,
        disable=not is_visible,
    )


def create_stage_bar(stage: Stage, completed_count: int, *, is_visible: bool) -> ProgressBar:
    """Return the bar of `stage`, of which `completed_count` rows were stored earlier."""
    note = "" if stage.requirements is None else "first batch"
    title = stage.title or stage.name
    return create_progress_bar(title, stage.estimate.row_count, completed_count, note, is_visible=is_visible)
