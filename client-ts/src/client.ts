import type {
  AccountInfo,
  Applied,
  CallInfo,
  Forecast,
  FoundTools,
  HeldCalls,
  ListedAccounts,
  ListedTool,
  ListedTools,
  NewCall,
  NewLink,
} from "./api.js";
import { Batches } from "./batches.js";
import { type Abortable, Call, resultIn } from "./call.js";
import { refusal, ToolqError } from "./errors.js";
import { Gateway, naming, type Token } from "./gateway.js";
import { asJson, checkedName, checkedUser } from "./input.js";
import type { Result } from "./result.js";

export interface ClientOptions {
  /** By default it is TOOLQ_TOKEN. */
  token?: Token | undefined;
  /** The person to act for, with their own credentials, keys and sessions. The token must allow that name. */
  user?: string | undefined;
  /** For how many seconds to wait for the gateway or Redis to come back, 30 by default. */
  outageTimeout?: number | undefined;
  /** Takes the place of the global `fetch`, for example to go through a proxy. */
  fetch?: typeof fetch | undefined;
}

/** An object, or its JSON as a model wrote it. */
export type Arguments = object | string;

export interface CallOptions {
  /** An idempotency key. This agent's calls with the same key, for the same user, are one call. */
  key?: NewCall["key"];
  /** For how many seconds the tool may run. By default, its server's config says. */
  timeout?: NewCall["timeout"];
  /** For how many seconds the call may wait for a worker. By default, its server's config says. */
  queueTimeout?: NewCall["queueTimeout"];
  /** From 0, which runs first, to 9. */
  priority?: NewCall["priority"];
  /** The name of the session to run in, for a server that keeps state. */
  session?: NewCall["session"];
  /** The person to make the call for. By default, the client's user. */
  user?: string | undefined;
  /** Ends the wait, which then throws the signal's reason. It also cancels the call, unless that has a key. */
  signal?: AbortSignal | undefined;
}

export interface SubmitOptions extends CallOptions {
  /** The kinds of question that you will answer for the server. */
  answers?: Array<"elicitation" | "sampling" | "roots"> | undefined;
}

export interface ToolsOptions extends Abortable {
  /** Lists only the tools for a model, with schemas that this vendor accepts. */
  schemas?: "openai" | "anthropic" | undefined;
}

export interface AccountOptions extends Abortable {
  /** The person whose account it is. By default, the client's user or the token's. */
  user?: string | undefined;
}

const RUN_SCRIPT = "mcp__scripts__run";

function environment(name: string): string | undefined {
  return (globalThis as { process?: { env?: Record<string, string> } }).process?.env?.[name] || undefined;
}

function accountPath(server: string): string {
  return `/v1/accounts/${encodeURIComponent(checkedName("server", server))}`;
}

/**
 * Submits calls to a fleet and waits for them, any number at once, over the same few connections. It needs no closing.
 *
 * @example
 * const fleet = new Client("https://tools.example.com", { token });
 * const result = await fleet.call("mcp__shop__refund", { order: 17 }, { key: "refund-17" });
 */
export class Client {
  /** The person that it acts for. */
  readonly user: string | undefined;
  readonly #given: [string | undefined, ClientOptions];
  #gateway: Gateway;
  #batches: Batches;
  #catalogs = new Map<string, { body: ListedTools; etag: string | null }>();

  /** @param url The address of the fleet's gateway. By default it is TOOLQ_URL. */
  constructor(url?: string | URL, { token, user, outageTimeout = 30, fetch }: ClientOptions = {}) {
    const address = url?.toString() ?? environment("TOOLQ_URL");
    token ??= environment("TOOLQ_TOKEN");
    this.user = user === undefined ? undefined : checkedUser(user);
    this.#given = [address, { token }];
    this.#gateway = new Gateway(address, token, outageTimeout, fetch);
    this.#batches = new Batches(this.#gateway);
  }

  /** A client that acts for a user, over this one's connections. To its `get`, any other call is unknown. */
  forUser(user: string): Client {
    const [address, options] = this.#given;
    const client = new Client(address, { ...options, user: checkedUser(user) });
    client.#gateway = this.#gateway;
    client.#batches = this.#batches;
    client.#catalogs = this.#catalogs;
    return client;
  }

  /** The tools that this agent may use. If nothing has changed, the same object comes back. */
  async tools({ schemas, signal }: ToolsOptions = {}): Promise<ListedTools> {
    const path = schemas ? `/v1/tools?schemas=${schemas}` : "/v1/tools";
    const known = this.#catalogs.get(path);
    const headers: Record<string, string> = known?.etag ? { "if-none-match": known.etag } : {};
    const answer = await this.#gateway.ask<ListedTools>({ method: "GET", path, headers, signal });
    if (known && !answer.body) return known.body;
    this.#catalogs.set(path, answer);
    return answer.body;
  }

  /** This agent's tools that fit a query, the best first. With a `limit` of 0, all that match. */
  async search(query: string, { limit = 10, signal }: { limit?: number } & Abortable = {}): Promise<ListedTool[]> {
    const path = `/v1/search/tools?${new URLSearchParams({ query: query.slice(0, 1000), limit: String(limit) })}`;
    return (await this.#gateway.ask<FoundTools>({ method: "GET", path, signal })).body.tools;
  }

  /** Submits a call, and waits for its result. It throws a `ToolqError` if the call is refused or ends without one. */
  async call(tool: string, args: Arguments = {}, { signal, ...options }: CallOptions = {}): Promise<Result> {
    const user = this.#userOf(options);
    return resultIn(await this.#batches.run("result", { ...options, user, tool, arguments: args }, signal));
  }

  /** Submits a call. Once this returns, the call is accepted. If its key was used before, it is the earlier call. */
  async submit(tool: string, args: Arguments = {}, { signal, ...options }: SubmitOptions = {}): Promise<Call> {
    const user = this.#userOf(options);
    const line = await this.#batches.run("accepted", { ...options, user, tool, arguments: args }, signal);
    if (line.error) throw new ToolqError(line.error);
    return new Call(line.id as string, this.#gateway, this.#batches, user, true);
  }

  /** Says whether this call would run, be held or be refused. It makes no call, and runs no hook. */
  async dryRun(tool: string, args: Arguments = {}, { signal, ...options }: CallOptions = {}): Promise<Forecast> {
    const body = asJson({ ...options, user: this.#userOf(options), tool, arguments: args });
    return (await this.#gateway.ask<Forecast>({ method: "POST", path: "/v1/dry-runs", body, signal })).body;
  }

  /** Runs a script, and waits for its result. The code is Python that calls tools with `await call(name, arguments)`. */
  run(code: string, options?: CallOptions): Promise<Result> {
    return this.call(RUN_SCRIPT, { code }, options);
  }

  /** A handle on a call that any process of this agent submitted. Whether it exists shows when the handle is used. */
  get(id: string): Call {
    return new Call(checkedName("call's id", id), this.#gateway, this.#batches, this.user, !this.user);
  }

  /** For an approver: the held calls that this token may decide on, the oldest first. It reads a page at a time. */
  async *heldCalls({ signal }: Abortable = {}): AsyncGenerator<CallInfo> {
    for (let after: string | null | undefined = ""; typeof after === "string"; ) {
      const path: string = `/v1/approvals?after=${encodeURIComponent(after)}`;
      const { body } = await this.#gateway.ask<HeldCalls>({ method: "GET", path, headers: naming(this.user), signal });
      yield* body.calls;
      after = body.next;
    }
  }

  /** A session, for servers that keep state. Give a name to go on with one, also from another process. */
  session(name: string = crypto.randomUUID()): Session {
    return new Session(checkedName("session", name), this, this.#gateway);
  }

  /** A single-use link at which a user connects their own account on a server. Show it to that user alone. */
  async connectLink(server: string, options: AccountOptions = {}): Promise<string> {
    return (await this.#askForUser<NewLink>("POST", `${accountPath(server)}/link`, options)).url;
  }

  /** Says of each server that takes users' own credentials whether a user has connected it. */
  async accounts(options: AccountOptions = {}): Promise<AccountInfo[]> {
    return (await this.#askForUser<ListedAccounts>("GET", "/v1/accounts", options)).accounts;
  }

  /** Ends a user's login to a server, and removes the secrets that it uses. It gives false if there were none. */
  async disconnectAccount(server: string, options: AccountOptions = {}): Promise<boolean> {
    return (await this.#askForUser<Applied>("DELETE", accountPath(server), options)).applied;
  }

  async #askForUser<T>(method: "GET" | "POST" | "DELETE", path: string, options: AccountOptions): Promise<T> {
    const headers = naming(this.#userOf(options));
    return (await this.#gateway.ask<T>({ method, path, headers, signal: options.signal })).body;
  }

  #userOf({ user }: CallOptions): string | undefined {
    return user === undefined ? this.user : checkedUser(user);
  }
}

/** Calls that share one private connection to each stateful server. Get one from the client's `session`. */
export class Session {
  readonly name: string;
  readonly #client: Client;
  readonly #gateway: Gateway;
  /** A call that names another user is in that user's session of this name. */
  readonly #users: Set<string | undefined>;
  #isClosed = false;

  constructor(name: string, client: Client, gateway: Gateway) {
    this.name = name;
    this.#client = client;
    this.#users = new Set([client.user]);
    this.#gateway = gateway;
  }

  async call(tool: string, args?: Arguments, options?: Omit<CallOptions, "session">): Promise<Result> {
    return this.#client.call(tool, args, { ...options, session: this.#nameIfOpen(options?.user) });
  }

  async submit(tool: string, args?: Arguments, options?: Omit<SubmitOptions, "session">): Promise<Call> {
    return this.#client.submit(tool, args, { ...options, session: this.#nameIfOpen(options?.user) });
  }

  run(code: string, options?: Omit<CallOptions, "session">): Promise<Result> {
    return this.call(RUN_SCRIPT, { code }, options);
  }

  /** Ends the session's connections, once its accepted calls have run. It gives false if there were none. */
  async close({ signal }: Abortable = {}): Promise<boolean> {
    this.#isClosed = true;
    const path = `/v1/sessions/${encodeURIComponent(this.name)}`;
    const closing = [...this.#users].map((user) =>
      this.#gateway.ask<Applied>({ method: "DELETE", path, headers: naming(user), signal }),
    );
    return (await Promise.all(closing)).some(({ body }) => body.applied);
  }

  #nameIfOpen(user: string | undefined): string {
    if (user !== undefined) this.#users.add(checkedUser(user));
    if (!this.#isClosed) return this.name;
    throw refusal("session_lost", "This session was closed, and its state is gone. Start a new one.");
  }
}
