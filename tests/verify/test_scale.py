import subprocess

from tests.support.server import BATON, Server


def test_scale_waits_for_the_pools_and_explains_refusals(tiny):
    def scale(*flags):
        command = [*BATON, "scale", "--url", server.url, *flags]
        return subprocess.run(command, capture_output=True, text=True, timeout=100)

    with Server(tiny, "--kv-tokens", 1024, key="secret") as server:
        done = scale("--prefill=1", "--decode=1", "--workers=0", "--api-key=secret")
        rows = sorted(line.split()[1:3] for line in done.stdout.splitlines()[1:])
        assert rows == [["decode", "ready"], ["prefill", "ready"]], done.stderr
        for flags, message in [
            (["--decode=2"], "give --api-key"),
            (["--prefill=0", "--decode=0", "--api-key=secret"], "must add up"),
        ]:
            refused = scale(*flags)
            assert refused.returncode == 1
            assert message in refused.stderr
