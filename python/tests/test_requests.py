import asyncio
import contextlib
import os
import signal
import time

import numpy as np
import pytest
import ringshard
from conftest import PATIENCE, kill, start, until
from ringshard import channel


def waiting(server):
    requests = []
    with pytest.raises(ringshard.Empty):
        while True:
            caller, request = server.recv(0)
            requests.append((request, caller.redelivered))
    return requests


def take_and_die():
    _held = channel.Service("s").server().recv(copy=False)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_call_that_raises_is_withdrawn():
    service = channel.Service("s")
    client = service.client()
    client.send(b"sent")
    errors = [
        pytest.raises(ringshard.TimedOut, client.call, b"1", 0.01),
        pytest.raises(ringshard.Empty, client.call, b"2", 0),
        pytest.raises(ringshard.TimedOut, client.call, b"3", expires_in=0.01),
        pytest.raises(ringshard.TimedOut, asyncio.run, client.call_async(b"4", expires_in=0.01)),
    ]
    pytest.raises(TimeoutError, asyncio.run, asyncio.wait_for(client.call_async(b"5"), 0.01))
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 1)
    errors.append(pytest.raises(KeyboardInterrupt, client.call, b"6"))
    signal.signal(signal.SIGALRM, previous)
    service.server().close()
    errors.append(pytest.raises(ringshard.Closed, client.call, b"7"))
    assert all(error.value.may_be_served is False and error.match("not served") for error in errors)
    assert waiting(service.server()) == [(b"sent", False)]


def test_a_call_that_a_dying_server_took_is_perhaps_served():
    client, child = channel.Service("s").client(), start(take_and_die)
    assert pytest.raises(ringshard.PeerDied, client.call, b"1").value.may_be_served
    child.join()
    assert waiting(channel.Service("s").server()) == []


@pytest.mark.parametrize("at_most_once", [False, True])
def test_a_redelivery_is_marked_or_dropped(at_most_once):
    client = channel.Service("s", at_most_once=at_most_once).client()
    client.send(b"1"), client.send(b"2")
    start(take_and_die).join()
    assert waiting(channel.Service("s").server()) == [(b"1", True), (b"2", False)][at_most_once:]


def test_a_request_expires():
    client, server = channel.Service("s").client(), channel.Service("s").server()
    client.send(b"late", expires_in=0.001)
    with contextlib.suppress(ringshard.TimedOut):
        asyncio.run(client.send_async(b"late", expires_in=0.05))
    wanted = client.send(b"in time", expires_in=PATIENCE)
    time.sleep(0.06)
    caller, request = server.recv(0)
    server.reply(caller, request)
    assert client.recv(0) == (wanted, b"in time") and waiting(server) == []


def test_attaching_waits_for_a_place_while_other_threads_run():
    with channel.Queue("q").sender() as sender:
        child = start(lambda: (channel.Queue("q").receiver(), signal.pause()))
        until(sender.peers)
        error = pytest.raises(ringshard.TimedOut, channel.Queue("q", attach_timeout=0.03).receiver).value
        assert error.peer.pid == child.pid

        async def main():
            attaching = asyncio.create_task(
                asyncio.to_thread(channel.Queue("q", attach_timeout=PATIENCE).receiver)
            )
            await asyncio.sleep(0.05)
            kill(child)
            (await attaching).close()

        asyncio.run(main())


def test_closing_withdraws_an_asynchronous_call():
    client, server = channel.Service("s").client(), channel.Service("s").server()

    async def main():
        calling = asyncio.create_task(client.call_async(b"1"))
        await asyncio.sleep(0.02)
        client.close()
        with pytest.raises(ValueError, match="closed"):
            await calling

    asyncio.run(main())
    assert waiting(server) == []


def test_a_request_of_an_unknown_type_stays_for_an_upgraded_server():
    service = channel.Service("s", types={1: [("id", "u8")]}, at_most_once=True)
    client = service.client()
    client.send(np.ones(1, [("id", "u8")]))
    with channel.Service("s").server() as server:
        pytest.raises(ringshard.WrongType, server.recv, 0)
    assert service.server().recv(0)[1]["id"] == 1
