// The addresses of toolq's pages, and of the JSON behind them.

/** Returns the URL of `/fleet/PATH` under Flower's prefix, without any `USER:PASSWORD@`, which `fetch` refuses. */
export function fleetUrl(path, query = {}) {
  const url = new URL(`../${path}`, import.meta.url);
  url.username = url.password = "";
  url.search = new URLSearchParams(query);
  return url;
}

/** The same without its origin. A browser keeps a login from the address only for such a link. */
export function href(path, query) {
  const { pathname, search } = fleetUrl(path, query);
  return pathname + search;
}

export const callPath = (id) => `calls/${encodeURIComponent(id)}`;
export const skillPath = (name) => `skills/${encodeURIComponent(name)}`;

const TIMEOUT_MS = 20_000;

/** Returns the `content`, or else a `message` that says what went wrong. */
export async function read(path, query) {
  try {
    // Following a redirect to the login would spoil one that the operator has begun in another tab.
    const response = await fetch(fleetUrl(path, query), { redirect: "error", signal: AbortSignal.timeout(TIMEOUT_MS) });
    const content = await response.json().catch(() => null);
    if (response.ok && content) return { content };
    const message = content?.message ?? `Flower answered ${response.status}. Reload the page.`;
    return { message, isRefusal: response.status === 400 };
  } catch {
    return { message: "Flower doesn't answer, or the login has expired." };
  }
}
