import assert from "node:assert/strict";
import { test } from "node:test";
import { Client } from "toolq-client";
import { errorOf, GATEWAY_PORT, kill, newTag, release, runs, startGateway, startRelay, until } from "./fleet.ts";

test("a submission whose reply is lost is one call", async (t) => {
  const [tag, relay] = [newTag(), await startRelay(t)];
  let lost = 0;
  relay.passes = (reply) => !reply.includes('"accepted"') || ++lost > 2;
  await new Client(relay.url).call("mcp__p__echo", { tag });
  assert.equal(lost, 3);
  assert.equal(runs(tag), 1);
});

test("a submission that is sent again says how old it is", async (t) => {
  const relay = await startRelay(t);
  const ages: unknown[] = [];
  relay.passes = () => ages.length > 1;
  const send: typeof fetch = (url, request) => {
    ages.push(JSON.parse(request?.body as string).submit[0].resentAfterMs);
    return fetch(url, request);
  };
  await new Client(relay.url, { fetch: send }).submit("mcp__p__echo");
  assert.equal(ages[0], undefined);
  assert.ok(Number(ages[1]) > 0);
});

test("a call whose reply is lost may have run, though no later sending gets out", async (t) => {
  const [tag, relay] = [newTag(), await startRelay(t)];
  relay.passes = () => {
    relay.close();
    return false;
  };
  const error = await errorOf(new Client(relay.url, { outageTimeout: 0.2 }).call("mcp__p__echo", { tag }));
  assert.deepEqual([error.code, error.mayHaveRun], ["broker_unavailable", true]);
  assert.match((await new Client().get(error.callId as string).result()).text, new RegExp(tag));
});

test("a call whose reply is lost may have run, though its token is then refused", async (t) => {
  const relay = await startRelay(t);
  relay.passes = (reply) => !reply.startsWith("HTTP/1.1 200");
  let sendings = 0;
  const send: typeof fetch = (url, request) =>
    fetch(url, sendings++ ? { ...request, headers: { authorization: "Bearer expired" } } : request);
  const error = await errorOf(new Client(relay.url, { fetch: send }).call("mcp__p__echo"));
  assert.deepEqual([error.code, error.mayHaveRun], ["denied", true]);
});

test("a client that has never reached its gateway fails at once, and has sent nothing", async (t) => {
  const relay = await startRelay(t);
  relay.close();
  const error = await errorOf(new Client(relay.url, { outageTimeout: Infinity }).call("mcp__p__echo"));
  assert.deepEqual([error.code, error.mayHaveRun, error.callId], ["broker_unavailable", false, undefined]);
});

test("a wait outlives its gateway", async (t) => {
  const [tag, gateway] = [newTag(), await startGateway(t)];
  const relay = await startRelay(t, gateway.port);
  const waiting = new Client(relay.url).call("mcp__p__wait", { tag });
  await until(() => runs(tag));
  await kill(gateway);
  release(tag);
  relay.target = GATEWAY_PORT;
  assert.equal((await waiting).text, `released ${tag}`);
  assert.equal(runs(tag), 1);
});

test("a call that is made while the gateway is away waits for it", async (t) => {
  const relay = await startRelay(t);
  let failures = 0;
  const send: typeof fetch = (...request) =>
    fetch(...request).catch(async (error) => {
      if (++failures === 3) await relay.reopen();
      throw error;
    });
  const client = new Client(relay.url, { fetch: send });
  await client.tools();
  relay.close();
  const [result] = await Promise.all([client.call("mcp__p__echo"), client.tools()]);
  assert.equal(result.text, "{}");
});
