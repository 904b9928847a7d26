"""Exchanges with real vLLM servers, one to a line. `make test-vllm RECORD=1` makes them anew."""

import base64
import hashlib
import json
import re
from pathlib import Path

import msgspec

RECORDING = Path(__file__).parents[1] / "vllm" / "recorded.jsonl"
_KEPT_METRICS = r"(?m)^vllm:(?:num_requests_\w+|kv_cache_usage_perc|num_preemptions_total|cache_config_info)\{.*\n"  # noqa: E501


def plain(body):
    """A request, without what differs from run to run."""
    body = re.sub(r'"(uuid|cache_salt)":"[0-9a-f]{32,}"', r'"\1":""', body)
    body = re.sub(
        r"base64,[\w+/=]+", lambda found: hashlib.sha256(found[0].encode()).hexdigest(), body
    )
    return json.loads(body or "null")


def items_of(body):
    return re.findall(r'"uuid":"(\w+)"', body)


def load():
    return [json.loads(line) for line in RECORDING.read_text().splitlines()]


def save(folder):
    """Of equal requests, those that were given a handover are all kept, and else the first."""
    kept = {}
    for file in sorted(folder.iterdir(), key=lambda file: int(file.name)):
        for exchange in _read(file):
            handover = re.findall(r'"remote_request_id":"[^"]+', exchange["reply"])
            key = json.dumps([*map(exchange.get, ("route", "request", "status")), handover])
            kept.setdefault(key, exchange)
    lines = (json.dumps(each, separators=(",", ":")) + "\n" for each in kept.values())
    # Offline, vLLM names a model by its folder.
    RECORDING.write_text(re.sub(r"/[\w./-]+/models--[\w./-]+", "m", "".join(lines)))


def _read(file):
    exchanges, batches = {}, []
    for line in map(json.loads, file.read_text().splitlines()):
        if "events" in line:
            batches.append(line["events"])
            continue
        exchange = exchanges.setdefault(line.pop("number"), {"request": "", "reply": ""})
        exchange |= line | {n: exchange[n] + line.get(n, "") for n in ("request", "reply")}
    posts = [each for each in exchanges.values() if each["route"].startswith("POST")]
    for batch in batches:
        sent = msgspec.msgpack.decode(base64.b64decode(batch))[0]
        cause = [each for each in posts if each["time"] < sent][-1]
        cause.setdefault("events", []).append(batch)
    for exchange in exchanges.values():
        if exchange["route"] == "GET /metrics":
            exchange["reply"] = "".join(re.findall(_KEPT_METRICS, exchange["reply"]))
        if items := items_of(exchange["request"]):
            exchange["items"] = items
        exchange["request"] = plain(exchange["request"])
        del exchange["time"]
        if "status" in exchange:
            yield exchange
