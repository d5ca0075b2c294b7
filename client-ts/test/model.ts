import { convertArrayToReadableStream, MockLanguageModelV4 } from "ai/test";

export type Ask = [tool: string, input: object];

const usage = {
  inputTokens: { total: 0, noCache: 0, cacheRead: 0, cacheWrite: 0 },
  outputTokens: { total: 0, text: 0, reasoning: 0 },
};

/** A model that gives these replies, and then stops. It makes up new call ids, unless it reuses the same few. */
export function scripted(replies: Ask[][], { reusesIds = false } = {}): MockLanguageModelV4 {
  const left = [...replies];
  const next = () => {
    const content = (left.shift() ?? []).map(([toolName, input], place) => ({
      type: "tool-call" as const,
      toolCallId: reusesIds ? `${toolName}:${place}` : crypto.randomUUID(),
      toolName,
      input: JSON.stringify(input),
    }));
    return { content, usage, finishReason: { unified: content.length ? "tool-calls" : "stop", raw: "" } as const };
  };
  return new MockLanguageModelV4({
    doGenerate: async () => ({ ...next(), warnings: [] }),
    doStream: async () => {
      const { content, ...end } = next();
      return { stream: convertArrayToReadableStream([...content, { type: "finish" as const, ...end }]) };
    },
  });
}

/** What the model was last told of its calls. */
export function told(model: MockLanguageModelV4) {
  const prompt = [...model.doGenerateCalls, ...model.doStreamCalls].at(-1)?.prompt ?? [];
  const parts = prompt.flatMap((message) => (message.role === "tool" ? message.content : []));
  return parts.flatMap((part) => (part.type === "tool-result" ? [JSON.parse(JSON.stringify(part.output))] : []));
}
