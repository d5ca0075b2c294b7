/** These need a server `own` that takes the secret `token`, and a second gateway that gives links to models. */

import assert from "node:assert/strict";
import { test } from "node:test";
import { generateText, isStepCount } from "ai";
import { Client } from "toolq-client";
import { tools } from "toolq-client/ai";
import { errorOf, newTag, setting } from "./fleet.ts";
import { scripted, told } from "./model.ts";

const fleet = new Client();

async function enterSecret(link: string | undefined): Promise<void> {
  const page = await fetch(link ?? assert.fail("There is no link."));
  const form = /name="form" value="(\w+)"/.exec(await page.text())?.[1] ?? "";
  const cookie = page.headers.get("set-cookie")?.split(";")[0] ?? "";
  const body = new URLSearchParams({ form, "secret:token": "s3cret" });
  assert.match(await (await fetch(page.url, { method: "POST", headers: { cookie }, body })).text(), /is connected/);
}

async function toldToModel(client: Client): Promise<string> {
  const model = scripted([[["mcp__own__echo", {}]]]);
  const offered = await tools(client, { user: newTag() });
  await generateText({ model, prompt: "Go.", tools: offered, stopWhen: isStepCount(2) });
  return JSON.stringify(told(model));
}

test("a call runs once its user has followed the link in its error", async () => {
  const user = newTag();
  await enterSecret((await errorOf(fleet.call("mcp__own__echo", {}, { user }))).loginUrl);
  assert.equal((await fleet.call("mcp__own__echo", {}, { user })).text, "{}");
});

test("a user's account is connected by a link, and then disconnected", async () => {
  const ann = fleet.forUser(newTag());
  await enterSecret(await ann.connectLink("own"));
  assert.deepEqual(await ann.accounts(), [{ server: "own", isConnected: true, lacksLogin: false, lacksSecrets: [] }]);
  assert.equal(await fleet.disconnectAccount("own", { user: ann.user }), true);
  assert.deepEqual((await ann.accounts())[0]?.lacksSecrets, ["token"]);
});

test("a model gets a link only from a gateway that allows it", async () => {
  assert.doesNotMatch(await toldToModel(fleet), /\/connect\//);
  assert.match(await toldToModel(new Client(setting("GATEWAY_FOR_MODELS"))), /connect their account at http/);
});
