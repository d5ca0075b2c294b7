import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import { generateText, isStepCount, type ModelMessage } from "ai";
import { Client, ToolqError } from "toolq-client";
import { type Options, ToolFailure, tools } from "toolq-client/ai";
import { kill, newTag, release, runs, start, startRelay, until } from "./fleet.ts";
import { type Ask, scripted, told } from "./model.ts";

const fleet = new Client();
const PAY: ModelMessage = { role: "user", content: "Pay." };

type Settings = Pick<Parameters<typeof generateText>[0], "tools" | "prepareStep" | "timeout"> & {
  messages?: ModelMessage[];
};

async function run(replies: Ask[][], options: Options = { conversation: newTag() }, settings: Settings = {}) {
  const model = scripted(replies, { reusesIds: true });
  const offered = await tools(fleet, options);
  const result = await generateText({ model, messages: [PAY], tools: offered, stopWhen: isStepCount(9), ...settings });
  return { model, result, told: told(model), messages: result.steps.flatMap((step) => step.response.messages) };
}

function payment(): [string, Ask] {
  const tag = newTag();
  return [tag, ["mcp__p__echo", { tag }]];
}

function answering(result: object): Ask {
  return ["mcp__p__act", { raw: JSON.stringify(result) }];
}

test("an agent that is killed in mid-call and started again has each effect once, and gets the result", async (t) => {
  const tag = newTag();
  const startAgent = () => start(t, process.execPath, "--no-warnings", `${import.meta.dirname}/agent.ts`, tag);
  const first = startAgent();
  await until(() => runs(tag));
  await kill(first);
  const second = startAgent();
  release(tag);
  await once(second, "close");
  assert.equal(second.output, `released ${tag}\n`);
  assert.deepEqual([runs(`before-${tag}`), runs(tag)], [1, 1]);
});

test("a model that is asked again with the same tools and messages makes the same call", async () => {
  const tag = newTag();
  const settings = { tools: await tools(fleet, { conversation: tag }) };
  await run([[["mcp__p__echo", { tag, amount: 5 }]]], {}, settings);
  await run([[["mcp__p__echo", { amount: 5, tag }]]], {}, settings);
  assert.equal(runs(tag), 1);
});

test("a run that resumes from a saved step repeats none of its calls, and skips none", async () => {
  const [conversation, pay] = payment();
  const { messages } = await run([[pay], [pay]], { conversation });
  await run([[pay], [pay]], { conversation }, { messages: [PAY, ...JSON.parse(JSON.stringify(messages.slice(0, 2)))] });
  assert.equal(runs(conversation), 3);
});

test("a call that got through on its second try isn't made again by a resumed run", async () => {
  const conversation = newTag();
  const pay: Ask = ["mcp__stateful__echo", { tag: conversation }];
  const { told } = await run([[["mcp__stateful__crash", {}]], [pay], [pay]], { conversation });
  assert.match(told[1].value, /session_lost/);
  await run([[pay]], { conversation });
  assert.equal(runs(conversation), 1);
});

test("a call that the model repeats runs again, in one reply and in the next", async () => {
  const [tag, pay] = payment();
  await run([[pay, pay], [pay]]);
  assert.equal(runs(tag), 3);
});

test("a call that the model repeats runs again, though each step's history is trimmed", async () => {
  const [tag, pay] = payment();
  const prepareStep: Settings["prepareStep"] = ({ messages }) => ({ messages: [PAY, ...messages.slice(1).slice(-2)] });
  await run([[pay], [pay], [pay]], undefined, { prepareStep });
  assert.equal(runs(tag), 3);
});

test("a call runs again when the user asks again", async () => {
  const [conversation, pay] = payment();
  const { messages } = await run([[pay]], { conversation });
  await run([[pay]], { conversation }, { messages: [PAY, ...messages, PAY] });
  assert.equal(runs(conversation), 2);
});

test("`turn` tells apart turns whose messages are alike", async () => {
  const [conversation, pay] = payment();
  for (const turn of [0, 1, 1]) await run([[pay]], { conversation, turn });
  assert.equal(runs(conversation), 2);
});

test("conversations share no call", async () => {
  const [tag, pay] = payment();
  await run([[pay]]);
  await run([[pay]]);
  assert.equal(runs(tag), 2);
});

test("a repeatable tool takes no key", async () => {
  const tag = newTag();
  release(tag);
  await run([[["mcp__p__wait_safely", { tag }]]], { conversation: tag });
  await run([[["mcp__p__wait_safely", { tag }]]], { conversation: tag });
  assert.equal(runs(tag), 2);
});

test("without a conversation, calls take no key and one warning says so", async (t) => {
  const warn = t.mock.method(console, "warn", () => {});
  const [tag, pay] = payment();
  await run([[pay]], {});
  await run([[pay]], {});
  assert.equal(runs(tag), 2);
  assert.equal(warn.mock.callCount(), 1);
  assert.match(warn.mock.calls[0]?.arguments[0], /may run twice.*`conversation`/);
});

test("a model that calls again after a lost reply gets the first call", async (t) => {
  const [[tag, pay], relay] = [payment(), await startRelay(t)];
  const offered = await tools(new Client(relay.url, { outageTimeout: 0 }), { conversation: tag });
  let replies = 0;
  relay.passes = () => replies++ > 0;
  const { told } = await run([[pay], [pay]], {}, { tools: offered });
  assert.match(told[0].value, /^Error \(broker_unavailable\).*\nThe tool may have run/);
  assert.equal(told[1].type, "text");
  assert.equal(runs(tag), 1);
});

test("a model that calls again after the SDK's timeout waits for the first call", async () => {
  const tag = newTag();
  const wait: Ask = ["mcp__p__wait", { tag }];
  const { told, messages } = await run([[wait]], { conversation: tag }, { timeout: { toolMs: 200 } });
  assert.match(told[0].value, /^Error \(aborted\).*\nThe tool may have run/);
  release(tag);
  await run([[wait]], { conversation: tag }, { messages: [PAY, ...messages] });
  assert.equal(runs(tag), 1);
});

test("an interrupted call doesn't invite a retry", async () => {
  const { told, result } = await run([[["mcp__stateful__crash", {}]]]);
  const error = result.steps[0]?.content.find((part) => part.type === "tool-error")?.error;
  assert.ok(error instanceof ToolFailure && error.cause instanceof ToolqError);
  assert.equal(told[0].type, "error-text");
  assert.match(
    told[0].value,
    new RegExp(`^Error \\(interrupted\\).*\nThe tool may have run. Don't.*${error.cause.callId}`),
  );
  assert.doesNotMatch(told[0].value, /retry/);
});

test("a refused call says that it didn't run", async () => {
  const { told } = await run([[["mcp__p__typed", { count: 0 }]]]);
  assert.match(told[0].value, /^Error \(invalid_arguments\).*count.*\nThe tool didn't run\.$/s);
});

test("a tool's own failure is an error in its own words", async () => {
  const { told } = await run([[answering({ content: [{ type: "text", text: "No such order." }], isError: true })]]);
  assert.deepEqual(told, [{ type: "error-text", value: "No such order." }]);
});

test("a structured result arrives as JSON", async () => {
  const { told } = await run([[answering({ content: [], structuredContent: { total: 5 } })]]);
  assert.deepEqual(told, [{ type: "json", value: { total: 5 } }]);
});

test("an image arrives as a file, if vendors take its type", async () => {
  const content = ["image/png", "image/tiff"].map((mimeType) => ({ type: "image", mimeType, data: "AAAA" }));
  const { told } = await run([[answering({ content })]]);
  assert.deepEqual(told[0].value, [
    { type: "text", text: "[image: image/tiff, content discarded]" },
    { type: "file", mediaType: "image/png", data: { type: "data", data: "AAAA" } },
  ]);
});

test("the model can load a skill", async () => {
  assert.match((await run([[["skill", { name: "notes" }]]])).told[0].value, /Write notes\./);
});

test("the model gets schemas that a vendor accepts", async () => {
  const offered = (await run([])).model.doGenerateCalls[0]?.tools?.find(({ name }) => name === "mcp__p__echo");
  assert.deepEqual(offered?.type === "function" && offered.inputSchema, { type: "object", properties: {} });
});

test("a conversation has a session of its own, and keeps it in the next run", async () => {
  const pid = async (conversation: string, turn: number) =>
    JSON.parse((await run([[["mcp__stateful__act", {}]]], { conversation, turn })).told[0].value).pid;
  const long = newTag().repeat(10);
  const first = await pid(long, 1);
  assert.equal(await pid(long, 2), first);
  assert.notEqual(await pid(newTag(), 1), first);
});

test("the model is told once that its session is lost, and then starts afresh", async () => {
  const echo: Ask = ["mcp__stateful__echo", {}];
  const { told } = await run([[["mcp__stateful__crash", {}]], [echo], [echo]]);
  assert.match(told[1].value, /^Error \(session_lost\).*\nThe tool didn't run. The next call starts afresh/);
  assert.deepEqual(told[2], { type: "text", value: "{}" });
});

test("two users' conversations with one id share no call", async () => {
  const [tag, pay] = payment();
  for (const user of ["ann", "bob", "ann"]) await run([[pay]], { conversation: tag, user });
  assert.equal(runs(tag), 2);
});
