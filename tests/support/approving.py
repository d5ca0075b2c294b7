"""A fleet whose agents' calls are held, and the staff who decide on them at its gateway."""

import secrets
from contextlib import contextmanager

import toolq
from tests.support.harness import ROOT, Fleet, puppet
from tests.support.issuer import running_issuer, token_from
from tests.support.rules import at_most, rule
from tests.support.servers.remote import serving
from tests.support.servers.sign_in_issuer import CLIENT_ID, CLIENT_SECRET, SignInIssuer
from tests.support.waiting import until

SERVERS = {
    "shop": puppet(script={"library": "shop", "tools": [{"name": "odd.name"}]}),
    "bank": puppet(script={"library": "bank"}),
}
CAREFUL = {"allow": ["*"], "requireApproval": ["*"]}
AGENTS = {
    "clerk": CAREFUL | {"actsFor": ["*"]},
    "junior": {"allow": ["*"], "rules": [rule("requireApproval", unless=at_most(5), reason="<b>Large</b>")]},
    "hasty": CAREFUL | {"approvalTimeoutMs": 200},
    "ann": CAREFUL | {"approves": ["*"]},  # a person with a token of her own
    "staff": {"approves": ["mcp__shop__*"]},
    "portal": CAREFUL | {"approves": ["*"], "actsFor": ["team-*"]},
    "office": CAREFUL | {"approves": ["mcp__shop__*"], "approvers": ["*@leads.example"], "actsFor": ["*"]},
    "closed": {"approves": ["*"], "approvers": []},
    "picky": {"approves": ["mcp__shop__odd.name", "mcp__shop__greet.me", "mcp__bank__/resources"]},
}


class Approving(Fleet):
    def settings(self, **changed_agents):
        sign_in = {"issuer": self.people.url, "clientId": CLIENT_ID, "clientSecret": CLIENT_SECRET}
        return {
            "agents": {name: own | {"token": f"token-of-{name}"} for name, own in AGENTS.items()} | changed_agents,
            "jwt": {"issuer": self.issuer.url, "audience": "toolq-fleet", "agentClaim": "azp", "userClaim": "email"},
            "connect": {"signIn": sign_in | {"userClaim": "email"}},
            "plugins": [{"use": "tests.support.servers.extensions:hooks", "config": {"name": "h"}}],
        }

    def token_of(self, agent, user=None, **claims):
        return token_from(self.issuer, azp=agent, email=user, **claims) if user else f"token-of-{agent}"

    def at_gateway(self, agent, user=None):
        """A client whose token names this agent and this user."""
        if (agent, user) not in self._clients:
            client = toolq.Client(self.gateway.url, token=self.token_of(agent, user))
            self._clients[agent, user] = self.enter_context(client)
        return self._clients[agent, user]

    def held(self, agent="clerk", user=None, tool="mcp__shop__echo", **arguments):
        """A held call, which was made through the gateway. Its arguments have its `tag`."""
        tag = secrets.token_hex(4)
        call = self.at_gateway(agent, user).submit(tool, {"tag": tag, **arguments})
        call.tag = tag
        until(lambda: call.state() not in ("queued", "running"))
        return call

    def cancel_held(self):
        for info in self.client.calls(state="held", limit=None):
            self.client.get(info.id).cancel()


@contextmanager
def approving_fleet(folder, redis_server):
    with running_issuer() as issuer, serving(SignInIssuer()) as people, Approving(folder, redis_server) as fleet:
        fleet.issuer, fleet.people, fleet.env["PYTHONPATH"] = issuer, people, str(ROOT)
        fleet.gateway = fleet.start(SERVERS, **fleet.settings()).start_gateway()
        yield fleet
        fleet.check_logs()
