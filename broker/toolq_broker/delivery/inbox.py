"""What Redis tells a worker: commands from scripts, calls that are handed over, and that something has changed."""

from collections.abc import Callable, Mapping

from toolq_broker.redis.link import Link
from toolq_broker.redis.subscriber import Subscriber


def subscriber(
    link: Link,
    inbox: str,
    commands: Mapping[str, Callable[[str], None]],
    *,
    on_handover: Callable[[bytes], None],
    on_publication: Callable[[bytes], None],
    on_queue_write: Callable[[str], None],
    on_connect: Callable[[], None],
) -> Subscriber:
    """A command's handler gets its subject, such as a call's id, a server's name or a session connection's id."""

    def on_command(message: bytes) -> None:
        command, _, subject = message.decode(errors="replace").partition("\n")
        if handler := commands.get(command):
            handler(subject)

    keys = link.keys
    channels = {
        keys.inbox_channel + inbox: on_command,
        keys.handover_channel + inbox: on_handover,
        keys.catalog_channel: on_publication,
    }
    return Subscriber(link, channels, on_connect=on_connect, on_queue_write=on_queue_write)


def watch_queue(listening: Subscriber, link: Link, server: str, occupied: int) -> None:
    """Has the subscriber report when the server next gets calls or messages to run."""
    listening.watch_queue(server, [*link.keys.inlets(server), link.keys.queue + server], occupied)
