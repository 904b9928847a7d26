"""The log, which goes to standard error."""

import logging


def configure(process: str) -> None:
    logging.basicConfig(format=f"%(asctime)s {process}: %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("baton").setLevel(logging.INFO)
