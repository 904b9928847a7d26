"""The connection to a real broker, and the records on it."""

import asyncio
import json
import logging

import pytest

from baton.cluster.nats.connection import NatsConnection, read_options
from baton.cluster.nats.records import RecordError, Seal
from baton.errors import SetupError
from baton.protocol.joining import FrontendAddress
from tests.support.broker import NatsServer, certificate, key_pair, operator_mode

SECRET = "s3cr/et@"
USER = f'authorization {{ user: me, password: "{SECRET}" }}'


class Reached(Exception):
    pass


async def attempt(url, **options):
    """`reached`, or why not."""

    async def session(client):
        await client.publish("baton.test")
        await client.flush()
        await client.flush()  # by now it has heard of a refusal
        await asyncio.sleep(0.1)
        raise Reached("reached")

    with pytest.raises((Reached, SetupError)) as caught:
        await asyncio.wait_for(NatsConnection(url, read_options(options)).run(session), 20)
    assert "s3cr" not in str(caught.value)
    return str(caught.value)


async def test_a_password_or_a_token_goes_in_the_url_or_the_options():
    with NatsServer(USER) as broker:
        assert await attempt(broker.url.replace("//", "//me:s3cr%2Fet%40@")) == "reached"
        assert await attempt(broker.url, user="me", password=SECRET) == "reached"
        assert "refused the credentials" in await attempt(broker.url.replace("//", "//me:s3cr@"))
        assert "refused the credentials" in await attempt(broker.url)
    with NatsServer("authorization { token: s3cret }") as broker:
        assert await attempt(broker.url.replace("//", "//s3cret@")) == "reached"
        assert await attempt(broker.url, token="s3cret") == "reached"
        assert "refused the credentials" in await attempt(broker.url, token="s3cr")


async def test_an_nkey_or_a_creds_file_is_used(tmp_path):
    user, path = key_pair(), tmp_path / "secret"
    with NatsServer(f"authorization {{ users: [{{nkey: {user.public_key.decode()}}}] }}") as broker:
        path.write_bytes(user.seed + b"\n")
        assert await attempt(broker.url, nkey=str(path)) == "reached"
        path.write_bytes(key_pair().seed)
        assert "refused the credentials" in await attempt(broker.url, nkey=str(path))
    config, creds = operator_mode()
    with NatsServer(config, jetstream=False) as broker:
        path.write_text(creds)
        assert await attempt(broker.url, creds=str(path)) == "reached"
        path.write_text(operator_mode()[1])
        assert "refused the credentials" in await attempt(broker.url, creds=str(path))


async def test_tls_checks_both_sides(tmp_path):
    (ca, ca_key), (cert, key) = certificate(tmp_path, "broker"), certificate(tmp_path, "client")
    tls = f'tls {{ cert_file: "{ca}", key_file: "{ca_key}", ca_file: "{cert}", verify: true }}'
    with NatsServer(tls) as broker:
        url = broker.url.replace("nats:", "tls:")
        assert await attempt(url, ca=ca, cert=cert, key=key) == "reached"
        assert "is not trusted" in await attempt(url, cert=cert, key=key)
        assert "is not trusted" in await attempt(broker.url)
        assert "takes a cert and a key" in await attempt(url, ca=ca)
    with NatsServer() as broker:
        assert "does not offer TLS" in await attempt(broker.url.replace("nats:", "tls:"))
        assert "does not offer TLS" in await attempt(broker.url, ca=ca)


async def test_a_user_with_too_few_permissions_is_told():
    users = "users: [{user: me, password: pw, permissions: {publish: other}}]"
    with NatsServer(f"authorization {{ {users} }}") as broker:
        said = await attempt(broker.url, user="me", password="pw")
        assert "does not allow" in said
        assert "baton.test" in said


async def test_a_refusal_after_it_has_worked_is_only_a_warning(caplog):
    async def until(condition):
        async with asyncio.timeout(20):
            while not condition():  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    async def session(_):
        link.working()
        await asyncio.Event().wait()

    caplog.set_level(logging.INFO)
    with NatsServer() as broker:
        link = NatsConnection(broker.url, read_options({}))
        running = asyncio.create_task(link.run(session))
        for config, said, times in [(USER, "connected", 1), ("", "refused the credentials", 1)]:
            await until(lambda: caplog.text.count(said) == times)  # noqa: B023
            broker.stop()
            broker.config = config
            broker.start()
        await until(lambda: caplog.text.count("connected") == 2)
        assert running.cancel()
        await asyncio.wait([running])


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"pasword": SECRET}, "takes creds, nkey, .* not pasword"),
        ({"token": 1}, "Expected `str"),
        ({"user": "me"}, "both a user and a password"),
        ({"user": "me", "password": SECRET, "token": SECRET}, "one way"),
        ({"nkey": SECRET}, "cannot read the nkey file"),
        ({"nkey": __file__}, "the nkey file is not one"),
        ({"creds": __file__}, "the creds file is not one"),
        ({"ca": __file__}, "cannot load the ca"),
        ({"cert": SECRET}, "cannot load the cert"),
        ({"key": __file__}, "needs its cert"),
    ],
)
def test_bad_options_are_refused_before_connecting(options, said):
    with pytest.raises(SetupError, match=said) as caught:
        NatsConnection("nats://127.0.0.1:1", read_options(options))
    assert "s3cr" not in str(caught.value)


def test_a_record_is_read_only_in_its_place_and_with_its_token_and_version():
    seal, record = Seal("a" * 16, "one"), FrontendAddress("name", "tcp://127.0.0.1:1")
    data = seal.close("here", record)
    assert seal.open("here", data, FrontendAddress) == record
    for reader, place, changed, said in [
        (Seal("b" * 16, "one"), "here", data, "another cluster token"),
        (Seal("a" * 16, "two"), "here", data, "another cluster token"),
        (seal, "there", data, "another cluster token"),
        (seal, "here", data.replace(b".1:1", b".1:2"), "another cluster token"),
        (seal, "here", json.dumps(json.loads(data) | {"version": 0}).encode(), "version 0"),
        (seal, "here", b"\xff", "cannot be read"),
    ]:
        with pytest.raises(RecordError, match=said):
            reader.open(place, changed, FrontendAddress)
