/** JSON that doesn't depend on the order of keys, which a model or a database may change. */
export function canonical(given: unknown): string {
  return JSON.stringify(given, (_, value) => {
    if (!value || typeof value !== "object" || Array.isArray(value) || ArrayBuffer.isView(value)) return value;
    return Object.fromEntries(Object.entries(value).sort(([a], [b]) => (a < b ? -1 : 1)));
  });
}
