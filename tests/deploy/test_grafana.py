"""The Grafana dashboard's queries, put to a real Prometheus that scrapes a real server."""

import itertools
import json
import math
import re
import time
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest
import yaml

from tests.support.server import SPLIT, Process, Server
from tests.support.tools import PROSE, ROOT, eventually, require

BOARD = json.loads((ROOT / "deploy/grafana.json").read_text())
PANELS = {panel["title"]: panel for panel in BOARD["panels"] if panel["type"] != "row"}


def test_panels_use_the_chosen_source_and_do_not_overlap():
    source, *others = BOARD["templating"]["list"]
    assert (source["name"], source["type"]) == ("datasource", "datasource")
    assert {each["datasource"]["uid"] for each in [*others, *PANELS.values()]} == {"${datasource}"}
    cells = [
        (at["x"] + x, at["y"] + y)
        for at in (panel["gridPos"] for panel in BOARD["panels"])
        for x, y in itertools.product(range(at["w"]), range(at["h"]))
    ]
    assert len(set(cells)) == len(cells)
    assert len({panel["id"] for panel in BOARD["panels"]}) == len(BOARD["panels"])
    assert len(PANELS) == sum("targets" in panel for panel in BOARD["panels"])


class Prometheus(Process):
    """With the scrape config that is shipped."""

    def __init__(self, server, folder):
        config = yaml.safe_load((ROOT / "deploy/prometheus.yml").read_text())
        [job] = config["scrape_configs"]
        job["scrape_interval"] = "500ms"
        job["static_configs"] = [{"targets": [server.url.removeprefix("http://")]}]
        (folder / job["authorization"]["credentials_file"]).write_text(server.key + "\n")
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
        super().__init__([require("prometheus"), *flags, "--web.listen-address=127.0.0.1:0"])
        self.variables = {"__rate_interval": "5m"}

    def ask(self, route, **fields):
        eventually(lambda: "ready to receive web requests" in self.log, 60)
        [address] = re.findall(r'"Listening on".* address=(\S+)', self.log)
        filled = {
            name: re.sub(r"\$(\w+)", lambda found: self.variables[found[1]], text)
            for name, text in fields.items()
        }
        with urlopen(f"http://{address}/api/v1/{route}?{urlencode(filled)}", timeout=30) as reply:
            return json.load(reply)["data"]

    def series(self, query):
        return self.ask("query", query=query)["result"]

    def wait_for_scrape(self):
        query = f"timestamp(up) > {time.time()} and up == 1"
        eventually(lambda: self.series(query), 60)

    def choose(self, variable):
        match, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        [self.variables[variable["name"]]] = self.ask(f"label/{label}/values", **{"match[]": match})

    def draw(self, panel):
        """The panel's values, by their legends."""
        lines = [
            (legend(target, series["metric"]), float(series["value"][1]))
            for target in panel["targets"]
            for series in self.series(target["expr"]) or pytest.fail(f"no data: {target['expr']}")
        ]
        assert len(dict(lines)) == len(lines), panel["title"]
        return dict(lines)


def legend(target, labels):
    return re.sub(r"\{\{(\w+)\}\}", lambda found: labels[found[1]], target["legendFormat"])


@pytest.mark.slow
def test_every_query_has_finite_data_after_some_traffic(tiny, tmp_path):
    with (
        Server(tiny, *SPLIT, "--kv-tokens", 4096, key="secret") as server,
        Prometheus(server, tmp_path) as prometheus,
    ):
        prometheus.wait_for_scrape()  # so that both prompts count, whenever scraping begins
        usages = []
        for _ in range(2):  # a rate needs two samples, and some series begin with their first event
            usages.append(server.complete(PROSE, max_tokens=20)["usage"])
            server.refusal("/v1/completions", {"prompt": PROSE, "temperature": -1})
            prometheus.wait_for_scrape()
        for variable in BOARD["templating"]["list"][1:]:
            prometheus.choose(variable)
        drawn = {title: prometheus.draw(panel) for title, panel in PANELS.items()}

    for title, lines in drawn.items():
        assert all(math.isfinite(value) and value >= 0 for value in lines.values()), (title, lines)
    assert drawn["Frontends up"] == {"up": 1}
    assert drawn["Workers"] == {"prefill": 1, "decode": 1}
    assert drawn["Failed or overloaded"] == {"share": 0}
    outcomes = {name for name, rate in drawn["Requests by outcome"].items() if rate}
    assert outcomes == {"completed", "invalid"}
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    share = cached / sum(usage["prompt_tokens"] for usage in usages)
    assert share > 0.4
    assert drawn["Prefix cache hits"]["hits"] == pytest.approx(share)
    assert len(drawn["KV in use"]) == 2
    for title in ("Tokens a second", "Hand-offs a second", "KV transfer time", "KV moved"):
        assert all(drawn[title].values()), title
