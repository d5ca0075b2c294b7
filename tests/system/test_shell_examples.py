"""The manual's shell examples work as a reader would type them, and print what the pages show."""

import pytest
import yaml

from tests.support.harness import ROOT, Fleet
from tests.support.manual import GUIDES, PAGES, TUTORIAL, Reader, blocks_of, name_of
from tests.support.matrix import exhaustive
from tests.support.processes import clean_environment
from tests.support.servers.protected import protected_server
from tests.support.waiting import until

README = ROOT / "README.md"
# `toolq up` is most of what a guide costs, so `make test` follows only the one that does without it.
QUICK_GUIDES = ["production"]
OTHER_GUIDES = [page.stem for page in GUIDES if page.stem not in QUICK_GUIDES]
# The blocks that have these words are tested by another file.
TESTED_ELSEWHERE = {"FLOWER_AUTH_PROVIDER": "tests/dashboard/test_behind_nginx.py"}
SHOP = """
import toolq

@toolq.tool(risk="write")
def refund(amount: float, currency: str = "EUR") -> str:
    raise ValueError("The order is unknown.")
"""


def runnable(page):
    blocks = [block for block in blocks_of(page) if block.commands and not block.is_marked_not_run]
    return [block for block in blocks if not any(words in block.text for words in TESTED_ELSEWHERE)]


def first_block(name, language):
    return next(block.text for block in blocks_of(ROOT / "docs" / name) if block.language == language)


@pytest.fixture
def reader(tmp_path):
    with Reader(tmp_path, clean_environment(TOOLQ_DATA_DIR=str(tmp_path / "data"))) as newcomer:
        yield newcomer


@pytest.mark.exhaustive
def test_the_readme(reader):
    (reader.folder / "examples").symlink_to(ROOT / "examples")
    reader.follow(runnable(README))


def test_the_tutorial(reader):
    reader.follow(blocks_of(TUTORIAL))


@pytest.mark.parametrize("name", QUICK_GUIDES + exhaustive(*OTHER_GUIDES))
def test_a_guide(reader, name):
    with protected_server() as wiki:
        reader.stand_ins["https://wiki.example.com"] = wiki.url
        reader.save_files(blocks_of(TUTORIAL))
        reader.follow(blocks_of(ROOT / f"docs/guides/{name}.md"))


@pytest.fixture(scope="module")
def shop(tmp_path_factory, redis_server):
    """The fleet that the reference pages speak of, with the refund that the history's page shows."""
    agents = yaml.safe_load(first_block("rules.md", "yaml"))["agents"]
    agents |= {"default": {"allow": ["*"]}, "assistant": {"allow": ["*"], "token": "a" * 32, "actsFor": ["*"]}}
    with Fleet(tmp_path_factory.mktemp("shop"), redis_server) as fleet:
        (fleet.folder / "shop.py").write_text(SHOP)
        fleet.start({"time": {"command": "mcp-server-time"}, "shop": {"python": "shop"}}, agents=agents)
        fleet.gateway = fleet.start_gateway()
        fleet.refund = fleet.client_of("support").submit("mcp__shop__refund", {"amount": 80}, user="ann")
        until(lambda: fleet.refund.state() == "held")
        fleet.refund.approve(by="eve@desk", reason="checked with finance")
        fleet.refund.result()
        yield fleet


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in (README, TUTORIAL, *GUIDES) and runnable(page)], ids=name_of
)
def test_a_reference_page(shop, tmp_path, page):
    url = shop.gateway.url
    env = shop.env | {"TOOLQ_TOKEN": "a" * 32, "ASSISTANT_TOKEN": "a" * 32, "CURSOR": "0"}
    env |= {"TOOLQ_URL": url} if "$TOOLQ_URL" in page.read_text() else {}
    stand_ins = dict.fromkeys(("https://tools.example.com", "https://login.crm.example.com"), url)
    with Reader(tmp_path, env, stand_ins | {"ID": shop.refund.id, "5d0c41f2": shop.refund.id[:8]}) as reader:
        misspelt = {"shop": {"python": "shop", "tools": {"refund": {"fixed": {"curency": "EUR"}}}}}
        shop.configure(misspelt, reader.folder / "shop.yaml")
        (reader.folder / "shop.py").write_text(SHOP)
        (reader.folder / "release-notes").mkdir()
        (reader.folder / "release-notes/SKILL.md").write_text(first_block("skills.md", "markdown"))
        reader.follow(runnable(page))
