// The JSON of the gateway's /v1 routes. `make schema` writes this file from their OpenAPI description.

export type Json = Record<string, unknown>;

export type ErrorCode =
  | "broker_unavailable"
  | "cancelled"
  | "denied"
  | "error"
  | "expired"
  | "interrupted"
  | "invalid_arguments"
  | "key_conflict"
  | "login_required"
  | "overloaded"
  | "rate_limited"
  | "server_error"
  | "server_unavailable"
  | "session_lost"
  | "session_required"
  | "timeout"
  | "too_large"
  | "unknown_call"
  | "unknown_skill"
  | "unknown_tool";

export type AccountInfo = {
  server: string;
  isConnected: boolean;
  lacksLogin: boolean;
  lacksSecrets: Array<string>;
};

export type Answers = {
  answers: Record<string, Json>;
};

export type Applied = {
  applied: boolean;
};

export type Approval = {
  id: string;
  status: "approved" | "denied" | "expired" | "held" | "withdrawn";
  message: string;
  decidedBy?: string | null | undefined;
  info?: CallInfo | null | undefined;
  digest?: string | null | undefined;
  arguments?: unknown | undefined;
  script?: string | null | undefined;
};

export type Batch = {
  call?: Array<NewCall> | undefined;
  submit?: Array<NewCall> | undefined;
  wait?: Array<string> | undefined;
  cancel?: Array<string> | undefined;
};

export type BatchLine = {
  type: "accepted" | "error" | "question" | "result";
  entry: number;
  id?: string | null | undefined;
  result?: Json | null | undefined;
  summary?: ToolSummary | null | undefined;
  error?: ApiError | null | undefined;
};

export type CallInfo = {
  id: string;
  state: State;
  server: string;
  tool: string;
  created: number;
  agent?: string | null | undefined;
  attempt?: number | undefined;
  worker?: string | null | undefined;
  started?: number | null | undefined;
  finished?: number | null | undefined;
  code?: string | null | undefined;
  message?: string | null | undefined;
  retryAfter?: number | null | undefined;
  retryOf?: string | null | undefined;
  retriedAs?: string | null | undefined;
  sameAs?: string | null | undefined;
  decidedBy?: string | null | undefined;
  heldDigest?: string | null | undefined;
  upstream?: string | null | undefined;
  user?: string | null | undefined;
  isError?: boolean | undefined;
  heldUntil?: number | null | undefined;
  hasLateResult?: boolean | undefined;
  dismissedBy?: string | null | undefined;
  parent?: string | null | undefined;
  heldReason?: string | null | undefined;
};

export type CallStatus = {
  id: string | null;
  state: State;
  result?: Json | null | undefined;
  error?: ApiError | null | undefined;
  questions?: Record<string, Json> | null | undefined;
  summary?: ToolSummary | null | undefined;
  info?: CallInfo | null | undefined;
};

export type Decided = {
  applied: boolean;
  approval: Approval;
};

export type ApiError = {
  code: string;
  message: string;
  mayHaveRun: boolean;
  callId?: string | null | undefined;
  retryAfter?: number | null | undefined;
  upstream?: Json | null | undefined;
  loginUrl?: string | null | undefined;
  isUrlForModels?: boolean | undefined;
};

export type Forecast = {
  outcome: "held" | "refused" | "run" | "unknown";
  reason?: string | null | undefined;
  code?: string | null | undefined;
  arguments?: Json | null | undefined;
  caveats?: Array<string> | undefined;
};

export type FoundTools = {
  tools: Array<ListedTool>;
};

export type HeldCalls = {
  calls: Array<CallInfo>;
  next?: string | null | undefined;
};

export type ListedAccounts = {
  accounts: Array<AccountInfo>;
};

export type ListedTool = {
  name: string;
  description: string;
  inputSchema: Json;
  server: string;
  transport: string;
  risk: "execute" | "network" | "read" | "write";
  riskSource: "annotations" | "config" | "guess";
  repeatable: boolean;
  definition: Json;
  maxOutputBytes?: number | null | undefined;
  remoteName?: string | null | undefined;
};

export type ListedTools = {
  generation: number;
  tools: Array<ListedTool>;
  unavailable: Record<string, string>;
};

export type NewCall = {
  tool: string;
  arguments?: unknown | undefined;
  key?: string | null | undefined;
  timeout?: number | null | undefined;
  queueTimeout?: number | null | undefined;
  priority?: number | undefined;
  session?: string | null | undefined;
  user?: string | null | undefined;
  answers?: Array<string> | undefined;
  requestId?: string | null | undefined;
  resentAfterMs?: number | null | undefined;
  trace?: Record<string, string> | undefined;
};

export type NewDecision = {
  digest?: string | null | undefined;
  reason?: string | null | undefined;
  requestId?: string | null | undefined;
};

export type NewLink = {
  url: string;
  expires: number;
};

export type RefusedRequest = {
  error: ApiError;
};

export type State = "cancelled" | "completed" | "failed" | "held" | "input_required" | "interrupted" | "queued" | "running" | "scheduled" | "waiting";

export type ToolSummary = {
  remoteToolName?: string | null | undefined;
  transport?: string | null | undefined;
  risk?: string | null | undefined;
  maxOutputBytes?: number | null | undefined;
  riskSource?: string | null | undefined;
  renamedTo?: string | null | undefined;
  shape?: string | null | undefined;
  fixed?: Array<string> | undefined;
};
