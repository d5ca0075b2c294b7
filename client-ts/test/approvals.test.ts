import assert from "node:assert/strict";
import { test } from "node:test";
import { Client } from "toolq-client";
import { errorOf, newTag, runs, startRelay, until } from "./fleet.ts";

const careful = new Client(undefined, { token: "token-of-careful" });
const staff = new Client(undefined, { token: "token-of-staff" });

async function hold(tag = newTag()) {
  const call = await careful.submit("mcp__p__echo", { tag });
  await until(async () => (await call.state()) === "held");
  return call;
}

test("an approver lists, reads and approves a held call", async () => {
  const tag = newTag();
  const call = await hold(tag);
  const ids = [];
  for await (const { id } of staff.heldCalls()) ids.push(id);
  assert.ok(ids.includes(call.id));
  const held = staff.get(call.id);
  assert.deepEqual((await held.approval()).arguments, { tag });
  assert.equal(await held.approve(), true);
  await call.result();
  assert.deepEqual([runs(tag), await held.deny(), (await held.approval()).decidedBy], [1, false, "agent staff"]);
});

test("a denial's reason reaches the agent", async () => {
  const call = await hold();
  assert.equal(await staff.get(call.id).deny({ reason: "Not today" }), true);
  assert.equal((await errorOf(call.result())).message, "agent staff denied the call: Not today.");
});

test("an approval of other arguments has no effect", async () => {
  const call = await hold();
  assert.equal(await staff.get(call.id).approve({ digest: "0".repeat(64) }), false);
  assert.equal(await call.state(), "held");
});

test("an approval whose answer is lost is still reported as one", async (context) => {
  const [call, relay] = [await hold(), await startRelay(context)];
  let answers = 0;
  relay.passes = (reply) => !reply.includes('"applied"') || ++answers > 1;
  assert.equal(await new Client(relay.url, { token: "token-of-staff" }).get(call.id).approve(), true);
  assert.equal(answers, 2);
});

test("an agent that is no approver is refused", async () => {
  assert.equal((await errorOf((await hold()).approve())).code, "denied");
});

test("an approver sees the script of a held step, and its caller gets the script's result", async () => {
  const code = `(await call("mcp__p__act", {"size": 2}))["text"]`;
  const result = careful.run(code);
  for (const tool of ["mcp__scripts__run", "mcp__p__act"]) {
    let id = "";
    await until(async () => {
      for await (const info of staff.heldCalls()) id = info.tool === tool ? info.id : id;
      return id;
    });
    assert.equal((await staff.get(id).approval()).script, tool === "mcp__p__act" ? code : undefined);
    await staff.get(id).approve();
  }
  assert.equal((await result).text, '"xx"');
});
