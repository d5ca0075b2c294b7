import type { BatchLine, NewCall } from "./api.js";
import { ToolqError } from "./errors.js";
import { callIdFor } from "./ids.js";
import { asJson } from "./input.js";

/** What ends an entry, if the call doesn't end first. */
export type Goal = "accepted" | "question" | "result" | "cancelled";

/** A call to make, to wait for or to cancel, which goes in one batch after another until it has its last line. */
export class Entry {
  readonly goal: Goal;
  readonly done: Promise<BatchLine | undefined>;
  /** Undefined until the call is accepted. */
  id: string | undefined;
  /** The queue or the connection that has it. Undefined once it is over. */
  holder: Set<Entry> | undefined;
  /** No other entry shares its request, which the gateway might refuse as a whole. */
  goesAlone = false;
  /** It has outlasted a wait. */
  isSlow = false;
  /** Its caller has left before its last line. */
  isAbandoned = false;
  /** A request that may have made the call went unanswered. */
  wentUnanswered = false;
  firstSent: number | undefined;
  failingSince: number | undefined;
  #new: { json: string; requestId: string; tool: string; hasKey: boolean } | undefined;
  #settle!: (outcome: BatchLine | undefined | Promise<never>) => void;

  constructor(goal: Goal, call: NewCall | string) {
    this.goal = goal;
    this.done = new Promise((settle) => {
      this.#settle = settle;
    });
    if (typeof call === "string") {
      this.id = call;
    } else {
      const requestId = crypto.randomUUID();
      this.#new = { json: asJson({ ...call, requestId }), requestId, tool: call.tool, hasKey: call.key != null };
    }
  }

  get size(): number {
    return this.#new?.json.length ?? 0;
  }

  /** The id that the call has, or will have if a sending of it gets through. */
  async callId(): Promise<string> {
    return this.#new ? callIdFor(this.#new.requestId, this.#new.tool) : (this.id as string);
  }

  /** The JSON for one more sending: the new call, or else the id. */
  encode(): string {
    if (!this.#new) return JSON.stringify(this.id);
    this.firstSent ??= performance.now();
    if (!this.wentUnanswered) return this.#new.json;
    const resent: Partial<NewCall> = { resentAfterMs: Math.floor(performance.now() - this.firstSent) + 1 };
    return `${this.#new.json.slice(0, -1)},${JSON.stringify(resent).slice(1)}`;
  }

  accept(id: string): void {
    this.id = id;
    this.#new = undefined;
  }

  moveTo(holder: Set<Entry> | undefined): void {
    this.holder?.delete(this);
    this.holder = holder?.add(this);
  }

  finish(line?: BatchLine): void {
    this.moveTo(undefined);
    this.#settle(line);
  }

  /** Ends with an error that is about the request. If the call exists or may exist, the error says so. */
  fail(error: ToolqError): void {
    this.moveTo(undefined);
    this.#settle(this.#throw(error));
  }

  async #throw({ code, message, retryAfter, cause }: ToolqError): Promise<never> {
    const mayHaveRun = !this.#new || this.wentUnanswered;
    // With a key, the call may be an earlier one, whose id only the gateway knows.
    const callId = mayHaveRun && !this.#new?.hasKey ? await this.callId() : undefined;
    if (!this.#new) message += ` Call ${callId} goes on, and can be asked for later.`;
    else if (callId) message += ` Call ${callId} may have been accepted; ask for it before you send it again.`;
    else if (mayHaveRun) message += " The call may have been accepted; send it again with the same key.";
    throw new ToolqError({ code, message, mayHaveRun, callId, retryAfter }, cause ? { cause } : undefined);
  }
}
