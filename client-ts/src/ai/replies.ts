/** A call's result or its error, in the parts that the AI SDK hands to a model. */

import type { JSONValue, ToolResultPart } from "ai";
import type { ApiError, Json } from "../api.js";
import { Result } from "../result.js";
import { canonical } from "./canonical.js";

// A vendor refuses a whole request for an image of another type, and the image would stay in the history.
const IMAGE_TYPES = ["image/gif", "image/jpeg", "image/png", "image/webp"];
const ADVICE_TO_PEOPLE = / (Start a new session, |Check its effects, then `toolq retry`).*/;

/** The `output` of a tool's result. It is plain JSON, so that it can be saved with a chat. */
export interface Reply {
  /** It is empty only if there are images. */
  text: string;
  /** Their data is in Base64. */
  images: { mediaType: string; data: string }[];
  structured?: unknown;
}

/** The `error` of a tool's error. Its `cause` is the `ToolqError`, or the `Result` of a tool that failed. */
export class ToolFailure extends Error {
  override name = "ToolFailure";

  /** This is what the AI SDK shows to the model. */
  override toString(): string {
    return this.message;
  }
}

export function fromResult(result: Result): Reply {
  if (result.isError) throw new ToolFailure(result.text, { cause: result });
  const found = result.content.map(imageIn);
  const images = found.filter((image) => image !== undefined);
  const content = result.content.filter((_, place) => !found[place]);
  const { structured } = result;
  const hasText = !images.length || content.length || structured !== undefined;
  const text = hasText ? new Result({ ...result.raw, content }, result.summary).text : "";
  return structured === undefined ? { text, images } : { text, images, structured };
}

function imageIn(block: Json | null): Reply["images"][number] | undefined {
  const embedded = (block?.type === "resource" && (block.resource as Json)) || {};
  const { mimeType, data } = block?.type === "image" ? block : { mimeType: embedded.mimeType, data: embedded.blob };
  if (typeof mimeType !== "string" || !IMAGE_TYPES.includes(mimeType) || typeof data !== "string") return undefined;
  const bare = data.replace(/\s/g, "");
  return bare.length % 4 === 0 && /^[A-Za-z0-9+/]+={0,2}$/.test(bare) ? { mediaType: mimeType, data: bare } : undefined;
}

export function toModelOutput({ text, images, structured }: Reply): ToolResultPart["output"] {
  if (!images.length) {
    return isJsonOf(structured, text)
      ? { type: "json", value: structured as JSONValue }
      : { type: "text", value: text };
  }
  const files = images.map(
    ({ mediaType, data }) => ({ type: "file", mediaType, data: { type: "data", data } }) as const,
  );
  return { type: "content", value: text ? [{ type: "text", text }, ...files] : files };
}

/** If the text says something else or has been cut, the model gets the text. */
function isJsonOf(structured: unknown, text: string): boolean {
  try {
    return structured !== undefined && canonical(JSON.parse(text)) === canonical(structured);
  } catch {
    return false;
  }
}

export function fromError(error: ApiError, isRepeatable: boolean, cause: unknown): ToolFailure {
  const wait = error.retryAfter ? ` Wait ${error.retryAfter} s before you try again.` : "";
  const what = `Error (${error.code}): ${error.message.replace(ADVICE_TO_PEOPLE, "")}`;
  return new ToolFailure(`${what}\n${advice(error, isRepeatable)}${wait}`, { cause });
}

function advice({ code, mayHaveRun, callId, loginUrl, isUrlForModels }: ApiError, isRepeatable: boolean): string {
  if (code === "session_lost") {
    return "The tool didn't run. The next call starts afresh, so first repeat the steps that built up the state.";
  }
  if (loginUrl && !mayHaveRun) {
    const how = isUrlForModels
      ? `Ask the user to connect their account at ${loginUrl} and then make the call again.`
      : "You can't connect an account. Ask the user to do so in their application, or through an operator.";
    return `The tool didn't run. ${how}`;
  }
  if (!mayHaveRun && code !== "key_conflict") return "The tool didn't run.";
  if (isRepeatable) return "This tool is safe to call again.";
  return (
    "The tool may have run. Don't call it again until you have checked whether it took effect. " +
    `If you can't check, tell the user${callId ? `, and give them the call's id: ${callId}` : ""}.`
  );
}

/** Whether this text of `fromError` is about a wait that was given up, or about a call that didn't run. */
export function leavesKeyFree(text: string): boolean {
  return /^Error \((broker_unavailable\)|aborted\)|.*\nThe tool didn't run\.)/s.test(text);
}
