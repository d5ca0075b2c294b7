import type { Json, ToolSummary } from "./api.js";

/** What a tool answered. A tool that reports its own failure still gives a result, so check `isError`. */
export class Result {
  /** The whole MCP result, as the server sent it. */
  readonly raw: Json;
  readonly summary: ToolSummary;
  /** The `skill` tool answers without making a call, and then there is no id. */
  readonly callId: string | undefined;

  constructor(raw: Json, summary?: ToolSummary | null, callId?: string | null) {
    this.raw = raw;
    this.summary = summary ?? {};
    this.callId = callId ?? undefined;
  }

  /** The MCP content blocks, such as `{type: "text", text: "..."}`. Nothing has checked their shape. */
  get content(): Json[] {
    return this.raw.content as Json[];
  }

  /** The result's `structuredContent`, if it has any. */
  get structured(): unknown {
    return this.raw.structuredContent ?? undefined;
  }

  /** Whether the tool reported a failure. If so, `text` usually says what went wrong. */
  get isError(): boolean {
    return this.raw.isError === true;
  }

  /**
   * The result as text for a model. It is never empty: a block that isn't text becomes a note, and structured content
   * stands in if there are no blocks. It is cut at the server's `maxOutputBytes`; `raw` stays whole.
   */
  get text(): string {
    const text =
      this.content.map(render).filter(Boolean).join("\n") ||
      JSON.stringify(this.structured) ||
      `(${this.summary.renamedTo ?? this.summary.remoteToolName} returned no text content)`;
    return cut(text, this.summary.maxOutputBytes);
  }
}

function render(block: Json | null): string {
  const { type, text, mimeType, uri, resource } = block ?? {};
  const embedded = (resource ?? {}) as Json;
  switch (type) {
    case "text":
      return typeof text === "string" ? text : "";
    case "image":
    case "audio":
      return `[${type}: ${mimeType || "unknown"}, content discarded]`;
    case "resource":
    case "resource_link": {
      if (typeof embedded.text === "string" && embedded.text) return embedded.text;
      const address = type === "resource" ? embedded.uri : uri;
      return `[resource: content discarded]${typeof address === "string" ? ` ${address}` : ""}`;
    }
    default:
      return `[unsupported content type: ${typeof type === "string" ? type : "unknown"}]`;
  }
}

function cut(text: string, maxBytes: number | null | undefined): string {
  if (maxBytes == null) return text;
  const encoder = new TextEncoder();
  const size = encoder.encode(text).length;
  if (size <= maxBytes) return text;
  const { read, written } = encoder.encodeInto(text, new Uint8Array(maxBytes));
  return `${text.slice(0, read)}\n[truncated: ${size - written} more bytes]`;
}
