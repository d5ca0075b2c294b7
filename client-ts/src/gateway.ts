/** Requests to the gateway: its address, the token, errors, and trying again while it is away. */

import type { RefusedRequest } from "./api.js";
import { refusal, ToolqError } from "./errors.js";
import { Limiter, onAbort, orAbort, pause } from "./waiting.js";

/** An agent's token, or a function that is called at first and whenever the gateway refuses the last token. */
export type Token = string | (() => string | Promise<string>);

// A gateway answers, or writes to its stream, at least every 15 s. One that is silent for longer has died or frozen.
const SILENCE_MS = 20_000;
// `fetch` doesn't say how an upload is going, so a large request gets the time that it would need on a slow line.
const SLOWEST_BYTES_PER_MS = 50;
const QUICK_REQUESTS_AT_ONCE = 8;
// Node's codes for a connection that never opened. Any other failure, as all in a browser, may follow a sending.
const UNSENT =
  /^(ECONNREFUSED|ENOTFOUND|EAI_AGAIN|UND_ERR_CONNECT_TIMEOUT|ERR_SSL_WRONG_VERSION_NUMBER)$|CERT|UNABLE_TO_/;

interface Request {
  method: "GET" | "POST" | "DELETE";
  path: string;
  body?: string | undefined;
  headers?: Record<string, string>;
  signal?: AbortSignal | undefined;
}

type Reader<T> = (response: Response, text: AsyncIterable<string>) => Promise<T>;

/** Something answers at the URL, but not as a gateway does. Trying again wouldn't help. */
class Unusable extends ToolqError {}

/** Its `mayHaveRun` says whether the request may have got to a gateway. */
export function unavailable(message: string, mayHaveRun: boolean, options?: ErrorOptions): ToolqError {
  return new ToolqError({ code: "broker_unavailable", message, mayHaveRun }, options);
}

/** The headers of a request that is for this user. */
export function naming(user: string | undefined): Record<string, string> {
  return user === undefined ? {} : { "toolq-user": encodeURIComponent(user) };
}

export class Gateway {
  readonly #base: string;
  readonly #token: Token | undefined;
  readonly #outageMs: number;
  readonly #fetch: typeof fetch;
  readonly #quickRequests = new Limiter(QUICK_REQUESTS_AT_ONCE);
  #bearer: Promise<string> | undefined;
  #wasReached = false;

  constructor(url: string | undefined, token: Token | undefined, outageTimeout: number, send?: typeof fetch) {
    if (!(outageTimeout >= 0)) throw new TypeError("`outageTimeout` must be a number of seconds.");
    this.#base = baseOf(url);
    this.#token = token;
    this.#bearer = token === undefined || typeof token === "function" ? undefined : Promise.resolve(asBearer(token));
    this.#outageMs = outageTimeout * 1000;
    this.#fetch = (...request) => (send ?? fetch)(...request); // a browser's refuses to be called as a method
  }

  /** Sends a request that is safe to repeat until it is answered. The body is undefined if the status is 304. */
  async ask<T>(request: Request): Promise<{ body: T; etag: string | null }> {
    const read: Reader<{ body: T; etag: string | null }> = async (response, text) => ({
      body: response.status === 304 ? (undefined as T) : this.decode(await whole(text)),
      etag: response.headers.get("etag"),
    });
    let since: number | undefined;
    let wentUnanswered = false;
    for (;;) {
      try {
        const answer = this.#quickRequests.run(() => this.exchange(request, read));
        return await orAbort(answer, request.signal);
      } catch (error) {
        if (!(error instanceof ToolqError)) throw error;
        since ??= performance.now();
        wentUnanswered ||= error.mayHaveRun && request.method === "POST";
        const ms = this.nextPause(error, since);
        if (ms === undefined) throw wentUnanswered ? Object.assign(error, { mayHaveRun: true }) : error;
        await pause(ms);
      }
    }
  }

  /** How long to wait after this error, in a run of failures that began at `since`. Undefined means to give up. */
  nextPause(error: ToolqError, since: number): number | undefined {
    const elapsed = performance.now() - since;
    const isHopeless = error.code !== "broker_unavailable" || error instanceof Unusable || !this.#wasReached;
    if (isHopeless || elapsed >= this.#outageMs) return undefined;
    // It varies, so that clients don't all come back at once.
    return Math.min(1000, 50 + elapsed / 4) * (1 - Math.random() / 2);
  }

  /** Sends a request once, and has `read` read the response. It throws a `ToolqError`, or the signal's reason. */
  async exchange<T>(request: Request, read: Reader<T>): Promise<T> {
    request.signal?.throwIfAborted();
    const stop = new AbortController();
    const forget = onAbort(request.signal, () => stop.abort());
    let timer: ReturnType<typeof setTimeout> | undefined;
    const expectNews = (extraMs = 0) => {
      clearTimeout(timer);
      timer = setTimeout(() => stop.abort(new Error(`it was silent for ${SILENCE_MS / 1000} s`)), SILENCE_MS + extraMs);
    };
    try {
      expectNews((request.body?.length ?? 0) / SLOWEST_BYTES_PER_MS);
      const response = await this.#send(request, stop.signal);
      const text = chunks(response, stop.signal, expectNews);
      if (response.status !== 200 && response.status !== 304) throw this.#refusal(response.status, await whole(text));
      this.#wasReached = true;
      return await read(response, text);
    } catch (error) {
      stop.abort();
      request.signal?.throwIfAborted();
      if (error instanceof ToolqError) throw error;
      const { code = "", message } = ((error as Error).cause ?? error) as { code?: string; message?: string };
      const mayHaveArrived = !UNSENT.test(code);
      this.#wasReached ||= mayHaveArrived;
      const reason = (message || code).trim().replace(/\.$/, "");
      throw unavailable(`Can't reach the gateway at ${this.#base}: ${reason}.`, mayHaveArrived, { cause: error });
    } finally {
      clearTimeout(timer);
      forget();
    }
  }

  decode<T>(text: string): T {
    try {
      return JSON.parse(text);
    } catch {
      throw this.notAGateway("its answer can't be read", true);
    }
  }

  notAGateway(why: string, mayHaveRun: boolean): ToolqError {
    const message = `${this.#base} isn't a toolq gateway with /v1: ${why}. Check the URL.`;
    return new Unusable({ code: "broker_unavailable", message, mayHaveRun });
  }

  async #send({ method, path, body, headers }: Request, signal: AbortSignal): Promise<Response> {
    for (let isRenewed = false; ; isRenewed = true) {
      const [bearer, authorization] = await this.#authorization(signal);
      const response = await this.#fetch(this.#base + path, {
        method,
        body: body ?? null,
        headers: { "content-type": "application/json", ...authorization, ...headers },
        redirect: "manual",
        signal,
      });
      if (response.status !== 401 || typeof this.#token !== "function") return response;
      if (this.#bearer === bearer) this.#bearer = undefined; // or another request has renewed it already
      if (isRenewed) return response;
      await response.body?.cancel();
    }
  }

  async #authorization(signal: AbortSignal): Promise<[Promise<string> | undefined, Record<string, string>]> {
    if (typeof this.#token === "function") this.#bearer ??= Promise.resolve().then(this.#token).then(asBearer);
    const bearer = this.#bearer;
    try {
      return [bearer, bearer ? { authorization: await orAbort(bearer, signal) } : {}];
    } catch (cause) {
      if (this.#bearer === bearer && typeof this.#token === "function") this.#bearer = undefined;
      throw unavailable("The token's function gave no token.", false, { cause }); // its message may hold a secret
    }
  }

  #refusal(status: number, body: string): ToolqError {
    try {
      const { error } = JSON.parse(body) as RefusedRequest;
      if (typeof error.mayHaveRun === "boolean") {
        this.#wasReached = true;
        return new ToolqError(error);
      }
    } catch {
      // This is from a proxy, or from something else that isn't the gateway.
    }
    const said = `${this.#base} answered HTTP ${status}.`;
    if (status === 401 || status === 403) return refusal("denied", `${said} Check the token.`);
    if (status === 413) return refusal("too_large", `${said} Raise the limit on requests in the gateway's proxy.`);
    if (status !== 408 && status !== 429 && status < 500) return this.notAGateway(`it answered HTTP ${status}`, false);
    this.#wasReached = true; // the proxy may have another gateway, or soon will
    return unavailable(said, true);
  }
}

async function* chunks(response: Response, signal: AbortSignal, onChunk: () => void): AsyncGenerator<string> {
  if (!response.body) return;
  const reader = response.body.getReader();
  const decoder = new TextDecoder();
  try {
    for (;;) {
      // In Node, a read may never end if the request is aborted just as its last bytes arrive.
      const { done, value } = await orAbort(reader.read(), signal);
      if (done) return;
      onChunk();
      yield decoder.decode(value, { stream: true });
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}

async function whole(text: AsyncIterable<string>): Promise<string> {
  let all = "";
  for await (const chunk of text) all += chunk;
  return all;
}

/** Takes the gateway's address, also as MCP clients are given it. */
function baseOf(url: string | undefined): string {
  if (url && /^https?:\/\/[^/?#@]+(\/[^?#]*)?$/i.test(url) && URL.canParse(url)) {
    return new URL(url).href.replace(/(\/v1|\/mcp)?\/*$/, "");
  }
  throw new TypeError(
    "Give the gateway's URL, or set TOOLQ_URL. It is like https://tools.example.com, with no password.",
  );
}

function asBearer(token: unknown): string {
  const bare = typeof token === "string" ? token.trim().replace(/^Bearer /, "") : "";
  if (!/^[ -~]+$/.test(bare)) throw new TypeError("The token must be printable ASCII, and not empty.");
  return `Bearer ${bare}`;
}
