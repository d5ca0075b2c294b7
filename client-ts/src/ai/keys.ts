/**
 * The idempotency key of a call that a model asks for.
 *
 * The model's own call id won't do: a model that is asked again gives a new one, and some models reuse theirs. So a key
 * names the conversation, the turn, the tool, the arguments, and the call's rank among the turn's equal calls. A turn
 * begins at a user's message, which is the last point that most programs have saved.
 */

import type { ModelMessage } from "ai";
import { sha256 } from "../ids.js";
import { canonical } from "./canonical.js";
import { leavesKeyFree } from "./replies.js";

let hasWarned = false;

function warnUnsaved(cause: string, advice: string): undefined {
  const risk = "a tool may run twice if the agent is killed in mid-call and started again";
  if (!hasWarned) console.warn(`toolq: ${cause}, so ${risk}. ${advice}`);
  hasWarned = true;
}

/** The keys of one run. A resumed run has a new object. */
export class Keys {
  readonly #conversation: string | undefined;
  readonly #turn: string | number | undefined;
  // The messages also show the turn's earlier calls, but they may have been trimmed.
  readonly #isTaken = new Map<string, boolean>();
  readonly #openings = new WeakMap<ModelMessage[], string>();
  #lastOpening: string | undefined;

  constructor(conversation: string | undefined, turn: string | number | undefined) {
    this.#conversation = conversation;
    this.#turn = turn;
  }

  /** Numbers equal calls. Nothing tells those of one reply apart, so their order doesn't matter. */
  async take(messages: ModelMessage[], tool: string, input: unknown): Promise<string | undefined> {
    if (this.#conversation === undefined) {
      return warnUnsaved("The AI SDK gives a conversation no id", "Give toolq's `tools` a `conversation`.");
    }
    const start = turnStart(messages);
    if (!start && this.#turn === undefined) {
      return warnUnsaved("The messages have none from the user", "Give toolq's `tools` a `turn`.");
    }
    const asked = canonical([tool, input]);
    const identity = await sha256(canonical([this.#conversation, this.#turn ?? [this.see(messages)], asked]));
    const earlier = keysUsed(messages.slice(start), asked);
    let rank = 0;
    while (this.#isTaken.get(`${identity}-${rank}`) ?? rank < earlier) rank++;
    this.#isTaken.set(`${identity}-${rank}`, true);
    return `${identity}-${rank}`;
  }

  /** The call didn't run or nobody heard how it ended, so the next equal call is a retry. */
  giveBack(key: string): void {
    this.#isTaken.set(key, false);
  }

  /** Notes a step, whose calls all get the same array. It gives the conversation up to the start of the turn. */
  see(messages: ModelMessage[]): string {
    let opening = this.#openings.get(messages);
    if (opening === undefined) {
      const start = turnStart(messages);
      opening = canonical(messages.slice(0, start).flatMap(lastingParts));
      const isAskedAgain = start === messages.length && opening === this.#lastOpening;
      if (isAskedAgain) this.#isTaken.clear();
      this.#openings.set(messages, opening);
      this.#lastOpening = opening;
    }
    return opening;
  }
}

function turnStart(messages: ModelMessage[]): number {
  return messages.findLastIndex(({ role }) => role === "user") + 1;
}

/** Leaves out what a program may make afresh for each run, such as a prompt with the time, or marks for a cache. */
function lastingParts({ role, content }: ModelMessage): object[] {
  if (role === "system") return [];
  const parts = typeof content === "string" ? [{ type: "text", text: content }] : content;
  return parts.map((part) => ({ ...part, role, providerOptions: undefined }));
}

function keysUsed(messages: ModelMessage[], asked: string): number {
  const open: string[] = [];
  let count = 0;
  for (const { content } of messages) {
    for (const part of typeof content === "string" ? [] : content) {
      if (part.type === "tool-call" && canonical([part.toolName, part.input]) === asked) open.push(part.toolCallId);
      if (part.type === "tool-result" && open.includes(part.toolCallId)) {
        open.splice(open.indexOf(part.toolCallId), 1);
        if (!(part.output.type === "error-text" && leavesKeyFree(part.output.value))) count++;
      }
    }
  }
  return count;
}
