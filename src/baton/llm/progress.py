"""A progress bar on standard error."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress(
    total: int, shown: bool, label: str = "Prompts", done: int = 0
) -> Iterator[Callable[[], None]]:
    """Yields a function that counts one prompt as done. Any thread may call it."""
    if not shown or not total:
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    # In a notebook, rich can only draw with ipywidgets.
    jupyter = None if importlib.util.find_spec("ipywidgets") else False
    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True, force_jupyter=jupyter),
        refresh_per_second=4,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task(label, total=total, completed=done)
        yield lambda: bar.advance(task)
