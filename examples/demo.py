"""A few calls through a running stack: `toolq up examples/mcp.json -- python examples/demo.py`."""

import subprocess
import tempfile
from pathlib import Path

import toolq

with toolq.Client(agent="demo") as fleet, tempfile.TemporaryDirectory() as repository:
    catalog = fleet.tools()
    print(f"Generation {catalog.generation} has {len(catalog)} tools.")

    print("\nmcp__time__get_current_time")
    print(fleet.call("mcp__time__get_current_time", {"timezone": "Asia/Tokyo"}).text)

    subprocess.run(["git", "init", "--quiet", repository], check=True)
    Path(repository, "notes.txt").write_text("Hello\n")
    call = fleet.submit("mcp__git__git_status", {"repo_path": repository})
    print(f"\nmcp__git__git_status was accepted as {call.id}. Any process can ask for its result:")
    print(fleet.get(call.id).result().text)

    try:
        fleet.call("mcp__git__git_status", {"repo": repository})
    except toolq.InvalidArguments as error:
        print(f"\nBad arguments never reach the server: {error}")
