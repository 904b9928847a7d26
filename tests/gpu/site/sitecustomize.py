"""On PYTHONPATH, this gives workers the usual sabotage, and bf16 in Triton's interpreter."""

import os
import runpy
import sys
from pathlib import Path

TESTS = Path(__file__).parents[2]

runpy.run_path(str(TESTS / "support/sabotage/sitecustomize.py"))
if "baton.worker.main" in sys.orig_argv:
    exec(runpy.run_path(str(TESTS / "support/tiers.py"))["ALWAYS_READ"])
if "baton.worker.main" in sys.orig_argv and os.environ.get("TRITON_INTERPRET") == "1":
    interpreter = runpy.run_path(str(TESTS / "gpu/interpreter.py"))
    interpreter["teach_bf16"]()
    interpreter["shorten_loops"]()
