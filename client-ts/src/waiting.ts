// Any number of waits may share a signal, and Node warns of a leak when one has more than ten listeners.
const reactions = new WeakMap<AbortSignal, Set<() => void>>();

/** Calls `react` when the signal aborts. It returns a function that takes this back. */
export function onAbort(signal: AbortSignal | undefined, react: () => void): () => void {
  if (!signal) return () => {};
  const all = reactions.get(signal) ?? new Set();
  if (!reactions.has(signal)) {
    reactions.set(signal, all);
    signal.addEventListener("abort", () => {
      for (const each of all) each();
    });
  }
  all.add(react);
  return () => all.delete(react);
}

/** Waits for the promise, or throws the signal's reason once that aborts. */
export function orAbort<T>(promise: Promise<T>, signal: AbortSignal | undefined): Promise<T> {
  return new Promise((resolve, reject) => {
    const forget = onAbort(signal, () => reject(signal?.reason));
    promise.then(resolve, reject).finally(forget);
    if (signal?.aborted) reject(signal.reason);
  });
}

/** Waits for the time, or less if `sooner` settles. It leaves no timer to keep a program from exiting. */
export function pause(ms: number, sooner?: Promise<unknown>): Promise<void> {
  return new Promise((resolve) => {
    const end = () => {
      clearTimeout(timer);
      resolve();
    };
    const timer = setTimeout(end, ms);
    sooner?.then(end, end);
  });
}

/** Lets only so many pieces of work run at once. */
export class Limiter {
  #free: number;
  readonly #waiting: (() => void)[] = [];

  constructor(most: number) {
    this.#free = most;
  }

  async run<T>(work: () => Promise<T>): Promise<T> {
    if (--this.#free < 0) await new Promise<void>((start) => this.#waiting.push(start));
    try {
      return await work();
    } finally {
      this.#free++;
      this.#waiting.shift()?.();
    }
  }
}
