"""A fleet whose servers take users' own credentials, and a person who opens its connect links."""

import html
import json
import re
from contextlib import contextmanager
from urllib.parse import urlsplit

import httpx2

from tests.support.harness import Fleet, puppet
from tests.support.servers.oauth_issuer import sign_in
from tests.support.servers.protected import protected_server
from tests.support.servers.remote import serving
from tests.support.servers.sign_in_issuer import CLIENT_ID, CLIENT_SECRET, SignInIssuer
from tests.support.waiting import PATIENCE, until
from toolq_broker.catalog.manifests import read_manifest
from toolq_broker.credentials.user_secrets import set_secret

AGENTS = {
    "assistant": {"allow": ["*"], "token": "token-of-assistant", "actsFor": ["*"]},
    "coder": {"allow": ["mcp__code__*"], "token": "token-of-coder", "actsFor": ["dev-*"]},
}


@contextmanager
def connecting_fleet(folder, redis_server):
    """`crm` wants a login, `code` a secret, and `both` both. `wiki` wants a login that the fleet shares.

    Its `gateway` has the default settings. At its `checking` one, people sign in at `people`.
    """
    with protected_server() as crm, serving(SignInIssuer()) as people, Fleet(folder, redis_server) as fleet:
        fleet.crm, fleet.people = crm, people
        fleet.servers = {
            "crm": crm.entry(oauth={"login": "user"}),
            "code": puppet(script={"library": "code"}, env={"TOKEN": "${user:code_token}"}),
            "both": crm.entry(oauth={"login": "user"}, headers={"X-Team": "${user:team}", "X-Key": "${user:key}"}),
            "wiki": crm.entry(oauth={"login": "shared"}),
        }
        fleet.configure(fleet.servers, agents=AGENTS)
        fleet.workers, fleet.registry = [fleet.start_worker()], fleet.start_registry()
        fleet.env["PAGES_SECRET"] = CLIENT_SECRET
        client = {"clientId": CLIENT_ID, "clientSecret": "${PAGES_SECRET}", "userClaim": "email"}
        fleet.sign_in = {"issuer": people.url, **client}
        fleet.gateway, fleet.checking = gateway_with(fleet), gateway_with(fleet, signIn=fleet.sign_in)
        until(lambda: len(fleet.on_link(read_manifest).user_needs) == 3)
        yield fleet
        fleet.check_logs()


def gateway_with(fleet, *arguments, **connect):
    path = fleet.folder / f"gateway-{len(fleet.processes)}.json"
    config = fleet.configure(fleet.servers, path, agents=AGENTS, **({"connect": connect} if connect else {}))
    gateway = fleet.start_gateway(*arguments, config=config)
    gateway.config = config
    return gateway


def add_personal_server(fleet, agent):
    """Adds `own`, which takes the secret `token`, to a running fleet. Returns a gateway that gives links to models."""
    settings = json.loads(fleet.config.read_text())
    servers = settings.pop("mcpServers") | {"own": puppet(env={"TOKEN": "${user:token}"})}
    fleet.configure(servers, **settings)
    config = fleet.configure({}, fleet.folder / "links.json", **settings, connect={"uncheckedLinksToModels": True})
    gateway = fleet.start_gateway(config=config)
    until(lambda: "own" in fleet.on_link(read_manifest).unlisted)
    fleet.on_vault(set_secret, "token", "the first user", "s3cret", by="a test")
    fleet.client_of(agent).call("mcp__own__echo", user="the first user")
    fleet.wait_for("own")
    return gateway


def headers_of(user, agent="assistant"):
    return {"Authorization": f"Bearer token-of-{agent}"} | ({"Toolq-User": user} if user else {})


class Person(httpx2.Client):
    """A browser without a screen. Each step returns the page's heading."""

    def __init__(self):
        super().__init__(verify=False, trust_env=False, timeout=PATIENCE)  # loading certificates is slow

    def open(self, url):
        assert urlsplit(url).hostname in ("127.0.0.1", "localhost"), url
        return self._show(self.get(url))

    def submit(self, **secrets):
        fields = {"form": self.form_token} | {f"secret:{name}": value for name, value in secrets.items()}
        return self._show(self.post(self._find(r'action="([^"]+)"'), data=fields))

    def at_issuer(self, account, **options):
        """Goes where the page leads, and comes back from there as this account."""
        return self.open(self.callback_for(account, **options))

    def callback_for(self, account, **options):
        return sign_in(self.next_url, account, **options)

    @property
    def next_url(self):
        return self._find(r'<a class="button" href="([^"]+)"')

    @property
    def form_token(self):
        return self._find(r'name="form" value="([^"]+)"')

    def _show(self, page):
        self.page = page
        return self._find(r"<h1>(.*)</h1>")

    def _find(self, pattern):
        found = re.search(pattern, self.page.text)
        assert found, self.page.text
        return html.unescape(found[1])


def connect_at(url, *, signs_in_as=None, account=None, **secrets):
    """Follows a link to its end."""
    with Person() as person:
        heading = person.open(url)
        if signs_in_as:
            person.submit()
            heading = person.at_issuer(signs_in_as)
        if heading.startswith("Connect"):
            heading = person.submit(**secrets)
        if account:
            heading = person.at_issuer(account)
        assert heading.endswith(" is connected"), person.page.text
