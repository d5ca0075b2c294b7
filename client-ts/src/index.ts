export type {
  AccountInfo,
  Approval,
  CallInfo,
  ErrorCode,
  Forecast,
  Json,
  ListedTool,
  ListedTools,
  State,
  ToolSummary,
} from "./api.js";
export type { Abortable, Call, DecisionOptions } from "./call.js";
export type {
  AccountOptions,
  Arguments,
  CallOptions,
  ClientOptions,
  Session,
  SubmitOptions,
  ToolsOptions,
} from "./client.js";
export { Client } from "./client.js";
export { ToolqError } from "./errors.js";
export type { Token } from "./gateway.js";
export type { Result } from "./result.js";
