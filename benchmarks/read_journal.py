"""A plugin that notes each Markdown file that its process opens."""

import os
import sys


def setup(scope, config):
    journal = os.open(config["journal"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    def note(event, arguments):
        if event == "open" and (path := str(arguments[0])).endswith(".md"):
            os.write(journal, f"{path}\n".encode())

    sys.addaudithook(note)
