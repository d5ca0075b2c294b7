/** The fleet's tools for the Vercel AI SDK. */

import { dynamicTool, jsonSchema, type Tool } from "ai";
import type { ListedTool } from "../api.js";
import type { Client, ToolsOptions } from "../client.js";
import { ToolqError } from "../errors.js";
import { sha256 } from "../ids.js";
import { isName } from "../input.js";
import { Keys } from "./keys.js";
import { fromError, fromResult, leavesKeyFree, type Reply, toModelOutput } from "./replies.js";

export { type Reply, ToolFailure } from "./replies.js";

export interface Options extends ToolsOptions {
  /** The conversation's id. Without one, calls get no keys and no session. */
  conversation?: string | undefined;
  /**
   * Names what the model is answering, such as by the id of the user's last message. By default the messages up to that
   * one do, which is enough unless they are trimmed so far that two turns look alike.
   */
  turn?: string | number | undefined;
  /** The person that the run is for, whose keys and sessions are their own. By default, the client's user. */
  user?: string | undefined;
}

/**
 * Gives the fleet's tools and the `skill` tool, for one run of `generateText`, `streamText` or an agent.
 *
 * @example
 * await generateText({ model, messages, tools: await tools(fleet, { conversation: chat.id }) });
 */
export async function tools(client: Client, options: Options = {}): Promise<Record<string, Tool>> {
  const { conversation, turn, user, schemas = "openai" } = options;
  const fleet = user === undefined ? client : client.forUser(user);
  if (conversation === "" || turn === "") throw new TypeError("`conversation` and `turn` can't be empty.");
  // A null from a database mustn't become a name that all conversations share.
  const keys = new Keys(conversation ?? undefined, turn ?? undefined);

  /** It was when the tools were listed, which may be long ago. */
  async function isStillRepeatable({ name }: ListedTool, signal: AbortSignal | undefined): Promise<boolean> {
    return (await fleet.tools({ schemas, signal })).tools.some((tool) => tool.name === name && tool.repeatable);
  }

  function offer(tool: ListedTool): Tool {
    return dynamicTool({
      description: tool.description,
      inputSchema: jsonSchema(tool.inputSchema),
      strict: false, // few servers' schemas meet the rules of OpenAI's strict mode
      toModelOutput: ({ output }) => toModelOutput(output as Reply),
      async execute(input, { messages, abortSignal: signal }) {
        keys.see(messages);
        const session = conversation ? await sessionName(conversation, tool.server) : undefined;
        let isRepeatable = tool.repeatable;
        let key: string | undefined;
        try {
          isRepeatable &&= await isStillRepeatable(tool, signal);
          key = isRepeatable ? undefined : await keys.take(messages, tool.name, input);
          return fromResult(await fleet.call(tool.name, input as object, { key, session, signal }));
        } catch (error) {
          if (!(error instanceof ToolqError || (signal?.aborted && error === signal.reason))) throw error;
          // After a tool's timeout the run goes on, so the model has to hear that the call may too.
          const aborted = { code: "aborted", message: "The wait for the tool was given up.", mayHaveRun: true };
          const known = error instanceof ToolqError ? error : aborted;
          // A resumed run can't tell whether the key's earlier call ran.
          const unsure = key &&
            known.code === "broker_unavailable" && { ...known, message: known.message, mayHaveRun: true };
          const failure = fromError(unsure || known, isRepeatable, error);
          if (key && leavesKeyFree(failure.message)) keys.giveBack(key);
          if (session && error instanceof ToolqError && error.code === "session_lost") {
            const lost = fleet.session(session);
            await lost.close({ signal }).catch(() => {}); // then the next call is told again
          }
          throw failure;
        }
      },
    });
  }

  const catalog = await fleet.tools({ schemas, signal: options.signal });
  return Object.fromEntries(catalog.tools.map((tool) => [tool.name, offer(tool)]));
}

/** Each server has its own, so that closing a lost one doesn't silently end the conversation's others. */
async function sessionName(conversation: string, server: string): Promise<string> {
  const name = `${conversation}/${server}`;
  return isName(name) ? name : sha256(name);
}
