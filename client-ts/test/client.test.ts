import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import { Client, type Result } from "toolq-client";
import { errorOf, newTag, release, runs, setting, start, startRelay, until } from "./fleet.ts";

const fleet = new Client();

function watching(see: (response: Response) => void): typeof fetch {
  return async (...request) => {
    const response = await fetch(...request);
    see(response);
    return response;
  };
}

test("a call gives its result", async () => {
  const result = await fleet.call("mcp__p__echo", { word: "hi" });
  assert.equal(result.text, '{"word": "hi"}');
  assert.deepEqual(result.content, [{ type: "text", text: result.text }]);
  assert.deepEqual(result.structured, { name: "echo", arguments: { word: "hi" } });
  assert.equal(result.isError, false);
});

test("a tool's own failure is a result", async () => {
  assert.ok((await fleet.call("mcp__p__act", { raw: '{"content":[],"isError":true}' })).isError);
});

test("a result that comes in many pieces arrives whole", async () => {
  const word = "é€😀".repeat(100_000);
  assert.deepEqual((await fleet.call("mcp__p__echo", { word })).structured, { name: "echo", arguments: { word } });
});

test("an unchanged catalog isn't sent again", async () => {
  const statuses: number[] = [];
  const client = new Client(undefined, { fetch: watching(({ status }) => statuses.push(status)) });
  const catalog = await client.tools();
  assert.ok(catalog.tools.some(({ name }) => name === "mcp__p__echo"));
  assert.equal(await client.tools(), catalog);
  assert.deepEqual(statuses, [200, 304]);
});

test("a search finds tools, the best first", async () => {
  const names = async (query: string) => (await fleet.search(query, { limit: 1 })).map(({ name }) => name);
  assert.deepEqual([await names("p & echo"), await names("qwzx")], [["mcp__p__echo"], []]);
});

test("a dry run says what would happen to a call", async () => {
  const careful = new Client(undefined, { token: "token-of-careful" });
  const forecast = await fleet.dryRun("mcp__p__echo", { word: "hi" });
  assert.deepEqual([forecast.outcome, forecast.arguments], ["run", { word: "hi" }]);
  assert.equal((await careful.dryRun("mcp__p__echo")).outcome, "held");
  assert.equal((await fleet.dryRun("mcp__p__missing")).code, "unknown_tool");
});

test("another client gets a submitted call by its id", async () => {
  const tag = newTag();
  const call = new Client().get((await fleet.submit("mcp__p__wait", { tag })).id);
  await until(async () => (await call.state()) === "running");
  release(tag);
  assert.equal((await call.result()).text, `released ${tag}`);
  assert.equal((await call.info()).agent, "root");
});

test("calls with one key are one call", async () => {
  const tag = newTag();
  const call = () => fleet.call("mcp__p__echo", { tag }, { key: tag });
  assert.equal((await call()).callId, (await call()).callId);
  assert.equal(runs(tag), 1);
});

test("a call with priority overtakes the others", async () => {
  const tag = newTag();
  await fleet.submit("mcp__narrow__wait", { tag });
  await until(() => runs(tag));
  const late = await fleet.submit("mcp__narrow__act", { sleep: 0.01 }, { priority: 9 });
  const early = await fleet.submit("mcp__narrow__act", { sleep: 0.01 }, { priority: 0 });
  release(tag);
  await late.result();
  assert.ok(Number((await early.info()).started) < Number((await late.info()).started));
});

test("a call past its timeout may have run", async () => {
  const error = await errorOf(fleet.call("mcp__p__wait", { tag: newTag() }, { timeout: 0.1 }));
  assert.deepEqual([error.code, error.mayHaveRun], ["timeout", true]);
  assert.equal(await fleet.get(error.callId as string).state(), "failed");
});

test("a refusal says when to try again", async () => {
  const slow = new Client(undefined, { token: "token-of-slow" });
  await slow.call("mcp__p__echo");
  const error = await errorOf(slow.submit("mcp__p__echo"));
  assert.deepEqual([error.code, error.mayHaveRun], ["rate_limited", false]);
  assert.ok(Number(error.retryAfter) > 3000);
});

test("an unknown call is an error", async () => {
  assert.equal((await errorOf(fleet.get("no/such call").result())).code, "unknown_call");
  assert.equal((await errorOf(fleet.get("no/such call").info())).code, "unknown_call");
});

const nested = JSON.parse(`${"[".repeat(2000)}${"]".repeat(2000)}`);
for (const [what, args, options, code] of [
  ["a misspelt option", {}, { keys: "a" }, "invalid_arguments"],
  ["NaN", { amount: Number.NaN }, {}, "invalid_arguments"],
  ["half a surrogate pair", { word: "\ud83d" }, {}, "invalid_arguments"],
  ["deep nesting", { nested }, {}, "too_large"],
  ["too many bytes", { word: "x".repeat(10_000_000) }, {}, "too_large"],
] as const) {
  test(`a call with ${what} is refused, and costs no other call`, async () => {
    const good = fleet.call("mcp__p__echo");
    const error = await errorOf(fleet.call("mcp__p__echo", args, options as object));
    assert.deepEqual([error.code, error.mayHaveRun], [code, false]);
    assert.equal((await good).text, "{}");
  });
}

test("a cancelled call can be retried", async () => {
  const tag = newTag();
  const call = await fleet.submit("mcp__p__wait", { tag });
  assert.equal(await call.cancel(), true);
  assert.equal((await errorOf(call.result())).code, "cancelled");
  assert.equal(await call.lateResult(), undefined);
  release(tag);
  assert.equal((await (await call.retry()).result()).text, `released ${tag}`);
});

test("aborting a call cancels it, even before the gateway has given its id", async (t) => {
  const [tag, stop, relay] = [newTag(), new AbortController(), await startRelay(t)];
  let id = "";
  relay.passes = (reply) => {
    if (id || !reply.includes('"accepted"')) return true;
    id = /"id":"([^"]+)"/.exec(reply)?.[1] as string;
    stop.abort();
    return false;
  };
  const waiting = new Client(relay.url).call("mcp__p__wait", { tag }, { signal: stop.signal });
  await assert.rejects(waiting, { name: "AbortError" });
  await until(async () => (await fleet.get(id).state()) === "cancelled");
});

test("aborting a call with a key leaves it running", async () => {
  const [tag, stop] = [newTag(), new AbortController()];
  const waiting = fleet.call("mcp__p__wait", { tag }, { key: tag, signal: stop.signal });
  await until(() => runs(tag));
  stop.abort();
  await assert.rejects(waiting, { name: "AbortError" });
  release(tag);
  assert.equal((await fleet.call("mcp__p__wait", { tag }, { key: tag })).text, `released ${tag}`);
  assert.equal(runs(tag), 1);
});

test("a program exits once it has aborted its wait", async (t) => {
  const program = `import { Client } from "toolq-client";
    const send = (url, request) => fetch(url.replace("wait=30", "wait=300"), request);
    const call = await new Client(undefined, { fetch: send }).submit("mcp__p__wait", { tag: "${newTag()}" });
    await call.result({ signal: AbortSignal.timeout(100) }).catch((error) => console.log(error.name));`;
  const child = start(t, process.execPath, "--input-type=module", "--eval", program);
  await once(child, "close");
  assert.equal(child.output, "TimeoutError\n");
});

test("a server's question is answered", async () => {
  const params = { message: "Sure?", requestedSchema: { type: "object", properties: {} } };
  const question = { method: "elicitation/create", params };
  const call = await fleet.submit("mcp__asking__act", { sleep: 0.1, question }, { answers: ["elicitation"] });
  const [[name, asked]] = Object.entries(await call.questions()) as [[string, typeof question]];
  assert.equal(asked.params.message, "Sure?");
  assert.equal(await call.answer(name, { action: "decline" }), true);
  assert.deepEqual(JSON.parse((await call.result()).text), { action: "decline" });
  assert.deepEqual(await call.questions(), {});
});

test("a session keeps its process until it is closed", async () => {
  const name = `a/b ${newTag()}`;
  const pid = async () => JSON.parse((await fleet.session(name).call("mcp__stateful__act")).text).pid;
  const first = await pid();
  assert.equal(await pid(), first);
  assert.equal(await fleet.session(name).close(), true);
  assert.notEqual(await pid(), first);
});

test("a token's function is called at first, and once after a refusal", async () => {
  const tokens = ["expired", "token-of-root", "unused"];
  const client = new Client(undefined, { token: async () => tokens.shift() as string });
  await Promise.all([client.tools(), client.tools(), client.call("mcp__p__echo")]);
  await client.call("mcp__p__echo");
  assert.deepEqual(tokens, ["unused"]);
});

test("a wrong token is denied", async () => {
  for (const token of ["wrong", () => "wrong"]) {
    const error = await errorOf(new Client(undefined, { token }).call("mcp__p__echo"));
    assert.deepEqual([error.code, error.mayHaveRun], ["denied", false]);
  }
});

test("the gateway's address may be the one that MCP clients are given", async () => {
  assert.equal((await new Client(`${setting("TOOLQ_URL")}/mcp`).call("mcp__p__echo")).text, "{}");
});

test("an address that isn't a gateway's is refused without being repeated", () => {
  for (const url of ["redis://:secret@127.0.0.1", "http://me:secret@127.0.0.1", ""]) {
    assert.throws(() => new Client(url), /^TypeError: Give the gateway's URL(?!.*secret)/);
  }
});

test("thousands of waiting calls take a few connections", async (t) => {
  const [tag, relay, stop] = [newTag(), await startRelay(t), new AbortController()];
  const client = new Client(relay.url);
  await client.submit("mcp__narrow__wait", { tag });
  const kept: Promise<Result>[] = [];
  const dropped: Promise<void>[] = []; // to run them all would take too long
  for (let round = 0; round < 20; round++) {
    for (let each = 0; each < 100; each++) {
      if (each % 20)
        dropped.push(
          assert.rejects(client.call("mcp__narrow__echo", {}, { signal: stop.signal }), { name: "AbortError" }),
        );
      else kept.push(client.call("mcp__narrow__echo", { number: kept.length }));
    }
    await client.submit("mcp__p__echo"); // so each round needs a request of its own
  }
  const { mostConnections } = relay;
  stop.abort();
  await Promise.all(dropped);
  release(tag);
  const numbers = (await Promise.all(kept)).map(({ text }) => JSON.parse(text).number);
  assert.deepEqual(numbers, [...kept.keys()]);
  // `fetch` may open a connection while one that has just become free is being put back.
  assert.ok(mostConnections <= 10, `${mostConnections} connections`);
});

test("a key is each user's own, and a call's user overrides the client's", async () => {
  const [tag, ann] = [newTag(), new Client(undefined, { user: "ann" })];
  const calls = [
    await ann.submit("mcp__p__echo", { tag }, { key: tag }),
    await ann.submit("mcp__p__echo", { tag }, { key: tag, user: "zoë" }),
    await fleet.submit("mcp__p__echo", { tag }, { key: tag }),
    await fleet.forUser("ann").submit("mcp__p__echo", { tag }, { key: tag }),
  ];
  await Promise.all(calls.map((call) => call.result()));
  const users = await Promise.all(calls.map(async (call) => (await call.info()).user ?? null));
  assert.deepEqual(users, ["ann", "zoë", null, "ann"]);
  assert.equal(runs(tag), 3);
});

test("to a client that has a user, another's call is unknown", async () => {
  const { id } = await fleet.submit("mcp__p__echo", {}, { user: "ann" });
  assert.equal((await errorOf(fleet.forUser("bob").get(id).result())).code, "unknown_call");
  assert.equal((await fleet.forUser("ann").get(id).result()).text, "{}");
});

test("closing a session ends that of its user", async () => {
  const session = fleet.forUser("zoë").session();
  await session.call("mcp__stateful__echo");
  assert.deepEqual([await fleet.session(session.name).close(), await session.close()], [false, true]);
});

test("a user that is null is refused", async () => {
  const user = null as unknown as string;
  assert.equal((await errorOf(fleet.call("mcp__p__echo", {}, { user }))).code, "invalid_arguments");
});
