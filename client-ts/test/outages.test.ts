/** These faults take the better part of a minute to show. */

import assert from "node:assert/strict";
import { describe, type TestContext, test } from "node:test";
import { setTimeout } from "node:timers/promises";
import { Client } from "toolq-client";
import {
  errorOf,
  GATEWAY_PORT,
  kill,
  newTag,
  release,
  runs,
  setting,
  startGateway,
  startRelay,
  until,
} from "./fleet.ts";

async function gatewayWithOwnRedis(t: TestContext) {
  const redis = await startRelay(t, Number(new URL(setting("TOOLQ_REDIS_URL")).port));
  const gateway = await startGateway(t, { redis: `redis://127.0.0.1:${redis.port}` });
  return { redis, url: `http://127.0.0.1:${gateway.port}` };
}

describe("outages", { concurrency: true }, () => {
  test("a wait outlives a restart of its gateway", async (t) => {
    const [tag, gateway] = [newTag(), await startGateway(t)];
    const waiting = new Client(`http://127.0.0.1:${gateway.port}`, { outageTimeout: 120 }).call("mcp__p__wait", {
      tag,
    });
    await until(() => runs(tag));
    await kill(gateway);
    release(tag);
    await startGateway(t, { port: gateway.port });
    assert.equal((await waiting).text, `released ${tag}`);
    assert.equal(runs(tag), 1);
  });

  test("a wait and a submission leave a frozen gateway", async (t) => {
    const [old, fresh, gateway] = [newTag(), newTag(), await startGateway(t)];
    const relay = await startRelay(t, gateway.port);
    const client = new Client(relay.url);
    const waiting = client.call("mcp__p__wait", { tag: old });
    await until(() => runs(old));
    gateway.kill("SIGSTOP");
    const submitting = client.call("mcp__p__echo", { tag: fresh });
    await until(() => relay.mostConnections === 2);
    relay.target = GATEWAY_PORT;
    release(old);
    await Promise.all([waiting, submitting]);
    assert.deepEqual([runs(old), runs(fresh)], [1, 1]);
  });

  test("a wait and a submission outlive an outage of Redis", async (t) => {
    const [old, fresh, { redis, url }] = [newTag(), newTag(), await gatewayWithOwnRedis(t)];
    const client = new Client(url, { outageTimeout: 120 });
    const waiting = client.call("mcp__p__wait", { tag: old });
    await until(() => runs(old));
    redis.close();
    const submitting = client.call("mcp__p__echo", { tag: fresh });
    release(old);
    await setTimeout(35_000); // the gateway itself gives up after 30 s
    await redis.reopen();
    await Promise.all([waiting, submitting]);
    assert.deepEqual([runs(old), runs(fresh)], [1, 1]);
  });

  test("a wait gives up on an outage of Redis that goes on, and names its call", async (t) => {
    const { redis, url } = await gatewayWithOwnRedis(t);
    const call = await new Client(url, { outageTimeout: 1 }).submit("mcp__p__wait", { tag: newTag() });
    redis.close();
    const error = await errorOf(call.result());
    assert.deepEqual([error.code, error.mayHaveRun, error.callId], ["broker_unavailable", true, call.id]);
  });
});
