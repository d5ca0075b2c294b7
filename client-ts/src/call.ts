import type {
  Answers,
  Applied,
  Approval,
  BatchLine,
  CallInfo,
  CallStatus,
  Decided,
  Json,
  NewDecision,
  State,
} from "./api.js";
import type { Batches } from "./batches.js";
import { ToolqError } from "./errors.js";
import { type Gateway, naming } from "./gateway.js";
import { asJson } from "./input.js";
import { Result } from "./result.js";

export interface Abortable {
  /** Ends the wait, which then throws the signal's reason. */
  signal?: AbortSignal | undefined;
}

export interface DecisionOptions extends Abortable {
  /** For the audit trail. The agent is told a denial's. */
  reason?: string | undefined;
  /** That of the arguments that the person saw. By default, of those that this handle's `approval` last gave. */
  digest?: string | undefined;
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
  #shownDigest: string | undefined;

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

  /** For an approver: a held call with the arguments that would run and a step's script, or why it is no longer held. */
  async approval(options?: Abortable): Promise<Approval> {
    const approval = await this.#send<Approval>("GET", `/v1/approvals/${encodeURIComponent(this.id)}`, options);
    this.#shownDigest = approval.digest ?? this.#shownDigest;
    return approval;
  }

  /** Lets a held call run, under the token's name. It gives false if the call isn't held, or has other arguments. */
  async approve(options: DecisionOptions = {}): Promise<boolean> {
    if (!(options.digest ?? this.#shownDigest)) await this.approval(options);
    return this.#decide("approve", options);
  }

  /** Refuses a held call, which then fails with `denied`. It gives false as `approve` does. */
  async deny(options: DecisionOptions = {}): Promise<boolean> {
    return this.#decide("deny", options);
  }

  async #decide(how: "approve" | "deny", { reason, digest = this.#shownDigest, signal }: DecisionOptions) {
    const path = `/v1/approvals/${encodeURIComponent(this.id)}/${how}`;
    const decision: NewDecision = { digest, reason, requestId: crypto.randomUUID() };
    return (await this.#send<Decided>("POST", path, { signal }, asJson(decision))).applied;
  }

  #ask<T = CallStatus>(method: "GET" | "POST", part: string, options?: Abortable, body?: string): Promise<T> {
    return this.#send<T>(method, `/v1/calls/${encodeURIComponent(this.id)}/${part}`, options, body);
  }

  async #send<T>(method: "GET" | "POST", path: string, options?: Abortable, body?: string): Promise<T> {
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
