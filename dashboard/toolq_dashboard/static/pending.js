// The panels for what needs an operator's decision: held calls, interrupted calls and changes to pinned servers.

import { actionButton } from "./actions.js";
import { h } from "./dom.js";
import { agentCell, ago, callCell, empty, note, rest, table } from "./widgets.js";

const DIFF_TONES = { "+": ".fleet-added", "-": ".fleet-removed", "@": ".text-body-secondary", " ": "" };

const subjectOf = (call) =>
  `${call.tool}${call.agent ? ` for ${call.agent}` : ""}${call.user ? ` (user ${call.user})` : ""}`;

function callTable(list, heading, now, detailOf, buttonsOf) {
  const rows = list.items.map((call) =>
    h(
      "tr",
      { "data-key": call.id },
      callCell(call),
      agentCell(call),
      h("td", ago(call.time, now)),
      h("td.fleet-wide", detailOf(call)),
      h("td", h("div.fleet-buttons", buttonsOf(call))),
    ),
  );
  return table(["Call", "Agent", "When", heading, ""], h("tbody", rows));
}

export function heldPanel({ held, now }) {
  if (!held.total) return empty("No call waits for approval.");
  const buttons = (call) => {
    const request = { id: call.id, reason: "" };
    return [
      actionButton("Approve", "primary", request, subjectOf(call), `Call ${call.id} runs, with the arguments it has.`),
      actionButton("Deny", "outline-danger", request, subjectOf(call), `Call ${call.id} fails. Its agent is told why.`),
    ];
  };
  return [callTable(held, "Arguments", now, argumentsOf, buttons), rest(held, "toolq calls --state held")];
}

function argumentsOf(call) {
  const command = h("code", `toolq approve ${call.id} --dry-run`);
  if (!call.arguments) return [note("Digest ", h("code", call.digest)), note(command, " prints them.")];
  return [
    h("pre.detail-code", call.arguments.text),
    call.arguments.isCut && note("Cut short. ", command, " prints all."),
  ];
}

export function interruptedPanel({ interrupted, now }) {
  if (!interrupted.total) return empty("No interrupted call waits for a decision.");
  const retry = (call) =>
    actionButton(
      "Retry",
      "primary",
      { id: call.id },
      subjectOf(call),
      `Call ${call.id} may have run. This runs it again.`,
    );
  return [
    callTable(interrupted, "Cause", now, (call) => call.message, retry),
    rest(interrupted, "toolq calls --state interrupted"),
  ];
}

export function pinsPanel({ pins }) {
  if (!pins.total) return empty("No pinned server has changed its tools.");
  return [pins.items.map(review), rest(pins, "toolq status")];
}

function review({ server, accepted, digest, diff, isCut }) {
  const effect = "Agents are offered its tools as shown here.";
  // If the diff was cut short, offer no button: the operator would accept changes that they haven't seen.
  const accept = isCut
    ? note("Too long to review here. Use ", h("code", `toolq accept ${server}`), ".")
    : actionButton("Accept", "primary", { server, accepted, digest }, `the changes to ${server}`, effect);
  const lines = diff.split("\n").map((line) => h(`div${DIFF_TONES[line[0]] ?? ".fw-bold"}`, line));
  return h(
    "div.fleet-review",
    { "data-key": server },
    h("header", h("span.fleet-name", server), accept),
    h("pre.detail-code", lines),
  );
}
