import type { ApiError, ErrorCode, Json } from "./api.js";

/**
 * A call ended without a result, or a request was refused. A tool's own failure is a `Result` whose `isError` is true.
 * Check `mayHaveRun` before you send a call again.
 */
export class ToolqError extends Error {
  override name = "ToolqError";
  /** The error's stable name. A newer gateway may have more of them. */
  readonly code: ErrorCode;
  /** Whether the tool may have run. If it is false, sending the call again is safe. */
  readonly mayHaveRun: boolean;
  /** The id of the call that the error is about, if there is one. */
  readonly callId: string | undefined;
  /** How many seconds to wait before trying again, if that is known. */
  readonly retryAfter: number | undefined;
  /** The server's own JSON-RPC error, if that is the cause. */
  readonly upstream: Json | undefined;
  /** With `login_required`, a single-use link at which the user connects their account, if the gateway gives one. */
  readonly loginUrl: string | undefined;
  /** Whether a model may be shown that link. If not, show it only to the user, yourself. */
  readonly isUrlForModels: boolean;

  constructor(error: ApiError, options?: ErrorOptions) {
    super(error.message, options);
    this.code = error.code as ErrorCode;
    this.mayHaveRun = error.mayHaveRun;
    this.callId = error.callId ?? undefined;
    this.retryAfter = error.retryAfter ?? undefined;
    this.upstream = error.upstream ?? undefined;
    this.loginUrl = error.loginUrl ?? undefined;
    this.isUrlForModels = error.isUrlForModels ?? false;
  }
}

export function refusal(code: ErrorCode, message: string): ToolqError {
  return new ToolqError({ code, message, mayHaveRun: false });
}
