/**
 * Makes and waits for any number of calls over five connections, with POST /v1/batch.
 *
 * A request can't be added to once it is sent, so each connection asks for a different `wait`. New calls take the free
 * connection with the longest one, where a lone call needs only one request. If the long ones are busy, the short ones
 * come round soon, and one always answers at once. Whenever a connection becomes free, it takes over the slow calls of
 * the shorter ones, so calls that wait for hours end up in a single request.
 */

import type { Batch, BatchLine, NewCall } from "./api.js";
import { Entry, type Goal } from "./entry.js";
import { ToolqError } from "./errors.js";
import { type Gateway, unavailable } from "./gateway.js";
import { orAbort, pause } from "./waiting.js";

const WAITS = [30, 5, 0.5, 0.05, 0];
const MOST_NEW_CALLS = 1000;
const MOST_IDS = 100_000;
const LONGEST_BATCH = 256 * 1024; // in characters of new calls; a longer call goes alone
const CANCEL_MS = 2000;

interface Connection {
  wait: number;
  /** The entries that rely on its request. */
  entries: Set<Entry>;
  request?: { sent: Entry[]; stop: AbortController } | undefined;
}

export class Batches {
  readonly #gateway: Gateway;
  readonly #connections: Connection[] = WAITS.map((wait) => ({ wait, entries: new Set() }));
  /** A cancel fails if its call's shard is down, and would take a whole batch with it. */
  readonly #canceller: Connection = { wait: 0, entries: new Set() };
  readonly #toMake = new Set<Entry>();
  readonly #toWait = new Set<Entry>();
  readonly #toCancel = new Set<Entry>();
  readonly #pausing = new Set<Entry>();
  #isPausing = false;
  #isDispatchDue = false;

  constructor(gateway: Gateway) {
    this.#gateway = gateway;
  }

  /** Makes a new call, or follows one by its id, and gives the line that meets the goal or ends the call. */
  async run(goal: Exclude<Goal, "cancelled">, call: NewCall | string, signal?: AbortSignal): Promise<BatchLine> {
    signal?.throwIfAborted();
    const entry = new Entry(goal, call);
    entry.goesAlone = entry.size > LONGEST_BATCH;
    this.#queue(entry);
    try {
      return (await orAbort(entry.done, signal)) as BatchLine;
    } catch (error) {
      if (signal?.aborted && error === signal.reason) {
        this.#abandon(entry);
        const isOwn = typeof call !== "string" && call.key == null;
        if (isOwn && entry.firstSent !== undefined) await this.#cancel(await entry.callId());
      }
      throw error;
    }
  }

  /** The caller waits a moment, since its program may be about to exit. After that, it goes on being sent. */
  #cancel(id: string): Promise<void> {
    const entry = new Entry("cancelled", id);
    this.#queue(entry);
    return pause(CANCEL_MS, entry.done);
  }

  #abandon(entry: Entry, line?: BatchLine): void {
    entry.isAbandoned = true;
    entry.finish(line);
    this.#dispatchSoon();
  }

  #queue(entry: Entry): void {
    entry.moveTo(!entry.id ? this.#toMake : entry.goal === "cancelled" ? this.#toCancel : this.#toWait);
    this.#dispatchSoon();
  }

  /** Calls that are made together go in one request. */
  #dispatchSoon(): void {
    if (this.#isDispatchDue) return;
    this.#isDispatchDue = true;
    queueMicrotask(() => {
      this.#isDispatchDue = false;
      for (const connection of [...this.#connections, this.#canceller]) {
        if (!connection.request) this.#start(connection);
        // A request that nobody waits for would keep the program from exiting.
        else if (!connection.entries.size && connection.request.sent.some((entry) => entry.isAbandoned)) {
          connection.request.stop.abort();
        }
      }
    });
  }

  #start(connection: Connection): void {
    const cancels = connection === this.#canceller;
    const made = cancels ? [] : this.#takeNew();
    const isShared = !made[0]?.goesAlone;
    const shorter = this.#connections.filter(({ wait }) => wait < connection.wait);
    const waits = () => [...this.#toWait, ...shorter.flatMap(({ entries }) => [...entries].filter((e) => e.isSlow))];
    // The gateway numbers the entries in this order.
    const batch: Record<keyof Batch, Entry[]> = {
      call: made.filter(({ goal }) => goal !== "accepted"),
      submit: made.filter(({ goal }) => goal === "accepted"),
      wait: isShared && connection.wait ? waits().slice(0, MOST_IDS) : [],
      cancel: cancels ? [...this.#toCancel].slice(0, MOST_NEW_CALLS) : [],
    };
    const sent = Object.values(batch).flat();
    if (!sent.length) return;
    for (const entry of sent) entry.moveTo(connection.entries);
    const lists = Object.entries(batch).map(([name, entries]) => `"${name}":[${entries.map((e) => e.encode())}]`);
    connection.request = { sent, stop: new AbortController() };
    void this.#send(connection, `{${lists}}`, sent, connection.request.stop.signal);
  }

  #takeNew(): Entry[] {
    const taken: Entry[] = [];
    let size = 0;
    for (const entry of this.#toMake) {
      size += entry.size;
      const isFull = size > LONGEST_BATCH || taken.length === MOST_NEW_CALLS;
      if (taken[0] && (isFull || entry.goesAlone || taken[0].goesAlone)) break;
      taken.push(entry);
    }
    return taken;
  }

  async #send(connection: Connection, body: string, sent: Entry[], signal: AbortSignal): Promise<void> {
    try {
      const request = { method: "POST", path: `/v1/batch?wait=${connection.wait}`, body, signal } as const;
      await this.#gateway.exchange(request, (response, text) => this.#read(connection, sent, response, text));
    } catch (error) {
      if (error instanceof ToolqError) this.#onFailure(connection, sent, error);
    }
    for (const entry of connection.entries) {
      entry.isSlow = connection.wait > 0 && entry.id !== undefined;
      this.#queue(entry);
    }
    connection.request = undefined;
    this.#dispatchSoon();
  }

  async #read(connection: Connection, sent: Entry[], response: Response, text: AsyncIterable<string>): Promise<void> {
    if (!response.headers.get("content-type")?.startsWith("application/jsonl")) {
      throw this.#gateway.notAGateway("its answer can't be read", true);
    }
    for (const entry of sent) if (entry.goal === "cancelled") entry.finish();
    let isInHand = false;
    let unread = "";
    for await (const chunk of text) {
      const lines = chunk.split("\n");
      lines[0] = unread + lines[0];
      unread = lines.pop() as string;
      for (const line of lines) {
        if (line) {
          const news = this.#gateway.decode<BatchLine>(line);
          const entry = sent[news.entry];
          if (entry?.holder) this.#onLine(entry, news, connection);
        } else if (!isInHand) {
          isInHand = true;
          for (const entry of connection.entries) entry.failingSince = undefined;
        }
      }
      if (!connection.entries.size) this.#dispatchSoon();
    }
    if (!isInHand) throw unavailable("The gateway's answer was cut short.", true);
  }

  #onLine(entry: Entry, line: BatchLine, connection: Connection): void {
    if (line.error?.code === "broker_unavailable") {
      if (entry.holder === connection.entries) this.#tryAgain(entry, new ToolqError(line.error));
    } else if (line.type === "question") {
      if (entry.goal === "question") this.#abandon(entry, line);
    } else if (line.type === "accepted" && entry.goal !== "accepted") {
      entry.accept(line.id as string);
    } else {
      entry.finish(line);
    }
  }

  #onFailure(connection: Connection, sent: Entry[], error: ToolqError): void {
    const isAboutBody = error.code === "invalid_arguments" || error.code === "too_large";
    const suspects = isAboutBody && sent.length > 1 ? sent.filter((entry) => !entry.id) : [];
    // One call that the gateway can't read mustn't cost the others, so each is sent again by itself.
    for (const entry of suspects) entry.goesAlone = true;
    if (!suspects.length) for (const entry of connection.entries) this.#tryAgain(entry, error);
  }

  #tryAgain(entry: Entry, error: ToolqError): void {
    entry.wentUnanswered ||= error.mayHaveRun;
    entry.failingSince ??= performance.now();
    const ms = this.#gateway.nextPause(error, entry.failingSince);
    if (ms === undefined) {
      entry.fail(error);
      return;
    }
    entry.moveTo(this.#pausing);
    if (this.#isPausing) return;
    this.#isPausing = true;
    setTimeout(() => {
      this.#isPausing = false;
      for (const each of this.#pausing) this.#queue(each);
    }, ms);
  }
}
