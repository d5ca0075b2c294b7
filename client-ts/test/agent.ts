/** An agent for a test to kill. It has saved only the user's message. */

import { isStepCount, streamText } from "ai";
import { Client } from "toolq-client";
import { tools } from "toolq-client/ai";
import { scripted, told } from "./model.ts";

const tag = process.argv[2] as string;
const model = scripted([[["mcp__p__echo", { tag: `before-${tag}` }]], [["mcp__p__wait", { tag }]]]);
const fleetTools = await tools(new Client(), { conversation: tag });
await streamText({ model, prompt: "Pay.", tools: fleetTools, stopWhen: isStepCount(5) }).consumeStream();
console.log(told(model).at(-1).value);
