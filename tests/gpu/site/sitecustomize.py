"""On PYTHONPATH, this gives workers the usual sabotage, and bf16 in Triton's interpreter."""

import os
import runpy
import sys
from pathlib import Path

TESTS = Path(__file__).parents[2]

runpy.run_path(str(TESTS / "support/sabotage/sitecustomize.py"))
if "baton.worker.main" in sys.orig_argv and os.environ.get("TRITON_INTERPRET") == "1":
    runpy.run_path(str(TESTS / "gpu/interpreter.py"))["teach_bf16"]()
    from baton.backends.torch import step

    step.SPAN_KEYS = 64  # so that a prompt that is quick to interpret fills a span
