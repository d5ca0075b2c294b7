"""A remote server that sends too much costs only its own calls."""

import gzip
import itertools
import select
import threading
import zlib
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache, partial
from socket import MSG_DONTWAIT

import psutil
import pytest
from websockets.frames import Frame, Opcode

import toolq
from tests.support.harness import Fleet, puppet
from tests.support.servers.remote import HttpPuppet, serving
from tests.support.servers.verbatim import replies
from tests.support.servers.verbatim_remote import VerbatimHttp, event, verbatim_websocket
from tests.support.waiting import until

MIB = 1024 * 1024
MOST_GROWTH = 60 * MIB
PING = b'{"jsonrpc":"2.0","id":"%b","method":"ping"}' % (b"x" * 100_000)


def frame(opcode, data):
    return Frame(opcode, data).serialize(mask=False)


PINGS = {"stream": event(PING), "sse": event(PING), "websocket": frame(Opcode.TEXT, PING)}
PINGS["frames"] = frame(Opcode.PING, b"x" * 125) * 1000
FLOODS = [(mode, unit) for mode in ("stream", "sse") for unit in (b"data: y\n\n", b"\n")]
FLOODS += [("websocket", frame(Opcode.TEXT, b"y")), ("websocket", frame(Opcode.PONG, b""))]


@pytest.fixture(scope="module")
def remotes():
    with ExitStack() as stack:
        servers = {mode: VerbatimHttp(mode) for mode in ("json", "stream", "sse")}
        servers |= {"websocket": verbatim_websocket(), "frames": verbatim_websocket()}
        yield {name: stack.enter_context(serving(server)) for name, server in servers.items()}


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server, remotes):
    with Fleet(tmp_path_factory.mktemp("floods"), redis_server) as fleet:
        fleet.guarded = fleet.enter_context(serving(HttpPuppet(fleet.folder, secret="the-client-secret")))
        oauth = {"issuer": fleet.guarded.url, "clientId": "a", "clientSecret": "the-client-secret", "scopes": ["tools"]}
        servers = {name: server.entry for name, server in remotes.items()}
        servers |= {"bystander": puppet(), "oauth": {"url": f"{fleet.guarded.url}/mcp", "oauth": oauth}}
        yield fleet.start(servers, limits={"resultBytes": MIB})
        fleet.check_logs()


@contextmanager
def bounded_memory(fleet):
    def watch():
        while not is_over.wait(0.005):
            sizes.append(worker.memory_info().rss)

    worker, is_over = psutil.Process(fleet.workers[0].pid), threading.Event()
    sizes = [worker.memory_info().rss]
    (watcher := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()
    assert max(sizes) - sizes[0] < MOST_GROWTH


def socket_of(connection):
    """Accepts a call, and returns the socket on which its answer is due."""
    if hasattr(connection, "open_stream"):
        connection.open_stream()
        server = connection.server
        return (server.sessions[connection.session] if server.mode == "sse" else connection).connection
    return connection.socket


def send_while_read(socket, data):
    """Sends `data` again and again, up to 200 MiB or until the other side stops reading. Returns how much it sent."""
    size = 0
    with suppress(OSError):
        while size < 200 * MIB and select.select([], [socket], [], 0.5)[1]:
            size += socket.send(data[size % len(data) :], MSG_DONTWAIT)
    return size


@cache
def packed(encoding, start=b""):
    """300 MiB of one letter after `start`, in 300 kB."""
    if encoding == "gzip":
        return gzip.compress(start) + gzip.compress(b"x" * MIB) * 300
    packer = zlib.compressobj(wbits=-15)
    return (packer.compress(b"x" * MIB) + packer.flush(zlib.Z_FULL_FLUSH)) * 300


@pytest.mark.parametrize(
    ("status", "kind", "encoding", "error"),
    [
        (200, "application/json", "gzip", toolq.TooLarge),
        (200, "application/json", "deflate", toolq.TooLarge),
        (200, "text/event-stream", "gzip", toolq.TooLarge),
        (400, "application/json", "gzip", toolq.ServerError),
        (500, "application/json", "gzip", toolq.Interrupted),
    ],
)
def test_a_compressed_body_is_unpacked_only_up_to_the_limit(running, remotes, status, kind, encoding, error):
    headers = {"Content-Type": kind, "Content-Encoding": encoding}
    remotes["json"].on_call = lambda http, _: http.reply(status, packed(encoding, b"data: "), headers)
    with bounded_memory(running), pytest.raises(error):
        running.client.call("mcp__json__say")


def test_a_compressed_body_within_the_limit_is_read(running, remotes):
    remotes["json"].on_call = lambda http, request: http.reply(
        200, gzip.compress(replies(request, session="unpacked")[0]), {"Content-Encoding": "gzip"}
    )
    assert running.client.call("mcp__json__say").text == "unpacked"


def test_layers_of_compression_are_refused(running, remotes):
    body = gzip.compress(packed("gzip"))
    remotes["json"].on_call = lambda http, _: http.reply(200, body, {"Content-Encoding": "gzip, gzip"})
    with pytest.raises(toolq.ServerError, match="compressed more than once"):
        running.client.call("mcp__json__say")


def test_the_body_of_a_challenge_for_a_token_is_not_read(running):
    headers = {"WWW-Authenticate": 'Bearer error="invalid_token"', "Content-Encoding": "gzip"}
    running.guarded.refusals = [(401, headers, packed("gzip"))]
    with bounded_memory(running):
        assert running.client.call("mcp__oauth__echo").text == "{}"


def test_the_body_of_a_redirect_is_not_read_and_the_token_follows_it(running):
    running.guarded.refusals = [(307, {"Location": "/moved", "Content-Encoding": "gzip"}, packed("gzip"))]
    with bounded_memory(running):
        assert running.client.call("mcp__oauth__echo").text == "{}"


def test_a_huge_event_on_the_shared_stream_fails_only_its_call(running, remotes):
    def answer(http, request):
        write = http.open_stream()
        write(b'data: {"id":%d,"result":"' % request["id"])
        for _ in range(100):
            write(b"x" * MIB)
        write(b'"}\n\n')

    session = running.client.call("mcp__sse__say").text
    remotes["sse"].on_call = answer
    with bounded_memory(running), pytest.raises(toolq.TooLarge):
        running.client.call("mcp__sse__say")
    assert running.client.call("mcp__sse__say").text == session


def test_a_websocket_is_not_compressed_and_ends_at_a_huge_message(running, remotes):
    def answer(connection, _):
        offers.append(connection.request.headers.get("Sec-WebSocket-Extensions"))
        connection.send(itertools.repeat(b"x" * MIB, 100), text=True)

    remotes["websocket"].on_call, offers = answer, []
    with bounded_memory(running), pytest.raises(toolq.Interrupted, match=r"over twice limits\.resultBytes"):
        running.client.call("mcp__websocket__say")
    assert offers == [None]


@pytest.mark.parametrize("name", PINGS)
def test_pings_from_a_server_that_takes_no_answers_are_left_unread(running, remotes, name):
    def flood(connection, _):
        with getattr(connection, "protocol_mutex", nullcontext()):  # it keeps a WebSocket's thread from reading
            sent.append(send_while_read(socket_of(connection), PINGS[name]))

    server, sent = remotes[name], []
    server.on_call, server.reads_answers = flood, False
    with bounded_memory(running):
        running.client.submit(f"mcp__{name}__say")
        until(lambda: sent)
    assert sent[0] < MOST_GROWTH
    assert running.client.call("mcp__bystander__echo").text == "{}"


@pytest.mark.exhaustive
def test_other_calls_go_on_while_every_transport_is_flooded(fleet):
    def flood(unit, connection, _):
        socket = socket_of(connection)
        with suppress(OSError):
            socket.sendall(unit * 100_000)
            flooding.append(unit)
            for _ in range(200):  # far more than a worker can read before the test ends
                socket.sendall(unit * 100_000)

    servers, flooding = {}, []
    for number, (mode, unit) in enumerate(FLOODS):
        server = fleet.enter_context(serving(verbatim_websocket() if mode == "websocket" else VerbatimHttp(mode)))
        server.on_call = partial(flood, unit)
        servers[f"s{number}"] = server.entry
    fleet.start(servers | {"bystander": puppet()})
    with bounded_memory(fleet):
        for name in servers:
            fleet.client.submit(f"mcp__{name}__say")
        until(lambda: len(flooding) == len(FLOODS))
        for number in range(5):
            assert fleet.client.call("mcp__bystander__echo", {"n": number}).structured["arguments"] == {"n": number}
