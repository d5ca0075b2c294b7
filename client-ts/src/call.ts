import type { Answers, Applied, BatchLine, CallInfo, CallStatus, Json, State } from "./api.js";
import type { Batches } from "./batches.js";
import { ToolqError } from "./errors.js";
import { type Gateway, naming } from "./gateway.js";
import { asJson } from "./input.js";
import { Result } from "./result.js";

export interface Abortable {
  /** Ends the wait, which then throws the signal's reason. */
  signal?: AbortSignal | undefined;
}

export function resultIn(line: BatchLine): Result {
  if (line.error) throw new ToolqError(line.error);
  return new Result(line.result as Json, line.summary, line.id);
}

/** A handle on one call, from the client's `submit` or `get`. The call goes on whether or not anyone holds one. */
export class Call {
  /** The id by which any process of the same agent can `get` the call. */
  readonly id: string;
  readonly #gateway: Gateway;
  readonly #batches: Batches;
  readonly #user: string | undefined;
  /** A batch has many users' calls, so another request has to show first that this one is the user's. */
  #mayWait: boolean;

  constructor(id: string, gateway: Gateway, batches: Batches, user: string | undefined, mayWait: boolean) {
    this.id = id;
    this.#gateway = gateway;
    this.#batches = batches;
    this.#user = user;
    this.#mayWait = mayWait;
  }

  /** Waits for the call to end. It throws a `ToolqError` if there is no result. Aborting leaves the call alone. */
  async result({ signal }: Abortable = {}): Promise<Result> {
    if (!this.#mayWait) await this.info({ signal });
    this.#mayWait = true;
    return resultIn(await this.#batches.run("result", this.id, signal));
  }

  /** The call's record as it is now. */
  async info(options?: Abortable): Promise<CallInfo> {
    return (await this.#ask("GET", "info", options)).info as CallInfo;
  }

  async state(options?: Abortable): Promise<State> {
    return (await this.#ask("GET", "info", options)).state;
  }

  /** Cancels the call, and says whether it is now cancelled. A server that has it is told, but may have acted. */
  async cancel(options?: Abortable): Promise<boolean> {
    return (await this.#ask("POST", "cancel", options)).state === "cancelled";
  }

  /**
   * Waits until the server asks something of the kinds that `submit` named in `answers`. It gives each open question
   * by its name, as an MCP request with `method` and `params`. There are none once the call has ended.
   */
  async questions({ signal }: Abortable = {}): Promise<Record<string, Json>> {
    for (let hasEnded = false; ; ) {
      const { questions } = await this.#ask("GET", "info", { signal });
      if (questions && Object.keys(questions).length) return questions;
      if (hasEnded) return {};
      hasEnded = (await this.#batches.run("question", this.id, signal)).type !== "question";
    }
  }

  /** Answers a question with an MCP result, such as `{action: "decline"}`. It gives false if that one isn't open. */
  async answer(name: string, result: Json, options?: Abortable): Promise<boolean> {
    const answers: Answers = { answers: { [name]: result } };
    return (await this.#ask<Applied>("POST", "answers", options, asJson(answers))).applied;
  }

  /** What the server answered to an interrupted call, if its worker came back with that. */
  async lateResult(options?: Abortable): Promise<Result | undefined> {
    const { result, summary } = await this.#ask("GET", "late-result", options);
    return result ? new Result(result, summary, this.id) : undefined;
  }

  /** Makes a call that ended without a result again, as a new call. Asking again gives the same one. */
  async retry(options?: Abortable): Promise<Call> {
    const { id } = await this.#ask("POST", "retry", options);
    return new Call(id as string, this.#gateway, this.#batches, this.#user, true);
  }

  async #ask<T = CallStatus>(method: "GET" | "POST", part: string, options?: Abortable, body?: string): Promise<T> {
    const path = `/v1/calls/${encodeURIComponent(this.id)}/${part}`;
    try {
      const headers = naming(this.#user);
      return (await this.#gateway.ask<T>({ method, path, body, headers, signal: options?.signal })).body;
    } catch (error) {
      if (!(error instanceof ToolqError) || error.callId) throw error;
      // A request about a call that failed says nothing of whether the call has run.
      throw Object.assign(error, { callId: this.id, mayHaveRun: true });
    }
  }
}
