// The panels for what needs an operator's decision: held calls, interrupted calls and changes to pinned servers.

import { actionButton, callButtons } from "./actions.js";
import { h } from "./dom.js";
import {
  agentCell,
  ago,
  badge,
  buttonsCell,
  callCell,
  command,
  empty,
  name,
  note,
  pager,
  table,
  until,
} from "./widgets.js";

const DIFF_TONES = { "+": ".fleet-added", "-": ".fleet-removed", "@": ".text-body-secondary", " ": "" };

const start = ({ text, isCut }) => h("code.fleet-start", text, isCut && "…");

function callTable(list, headings, cellsOf, actions) {
  const rows = list.items.map((call) =>
    h(
      "tr",
      { "data-key": call.id },
      callCell(call),
      agentCell(call),
      cellsOf(call),
      buttonsCell(callButtons(call, actions)),
    ),
  );
  return table(["Call", "Agent", ...headings, ""], h("tbody", rows));
}

export function heldPanel({ held, now }) {
  if (!held.total) return empty("No call waits for approval.");
  const cells = (call) => [
    h("td", ago(call.created, now)),
    h("td", call.heldUntil && until(call.heldUntil, now)),
    h("td.fleet-wide", call.arguments ? start(call.arguments) : note("Not shown in this list.")),
  ];
  return [callTable(held, ["Made", "Expires", "Arguments"], cells, ["approve", "deny"]), pager("held", held)];
}

export function interruptedPanel({ interrupted, now }) {
  if (!interrupted.total) return empty("No interrupted call waits for a decision.");
  const cells = (call) => [
    h("td", ago(call.finished, now)),
    h("td.fleet-wide", outcomeOf(call), call.arguments && note("Arguments: ", start(call.arguments))),
  ];
  return [
    callTable(interrupted, ["When", "What is known"], cells, ["retry", "dismiss"]),
    pager("interrupted", interrupted),
  ];
}

function outcomeOf({ hasLateResult, lateResult, message }) {
  if (!hasLateResult) return message;
  const result = lateResult?.content && note("Result: ", start(lateResult.content));
  return [
    h("span.fleet-badges", badge("late result", "warning"), lateResult?.isError && badge("tool error", "danger")),
    " ",
    message,
    result,
  ];
}

export function pinsPanel({ pins }) {
  if (!pins.total) return empty("No pinned server has changed its tools.");
  const reviews = pins.items.map((pin) =>
    h("div.fleet-review", { "data-key": pin.server }, pin.isUnpublished ? unpublished(pin) : review(pin)),
  );
  return [reviews, pager("pins", pins)];
}

function unpublished({ server }) {
  return [h("header", name(server)), note("Accepted, but its tools stay withheld until a registry publishes that.")];
}

function review({ server, accepted, digest, lines, isCut }) {
  const effect = "Agents are offered its tools as shown here.";
  // If the diff was cut short, offer no button: the operator would accept changes that they haven't seen.
  const accept = isCut
    ? note("Too long to review here. Use ", command(`accept ${server}`), ".")
    : actionButton("Accept", "primary", { server, accepted, digest }, `the changes to ${server}`, effect);
  return [h("header", name(server), accept), h("pre.detail-code", lines.map(diffLine))];
}

function diffLine(stretches) {
  const marked = stretches.map(([text, isChanged]) => (isChanged ? h("mark", text) : text));
  return h(`div${DIFF_TONES[stretches[0][0][0]] ?? ".fw-bold"}`, marked);
}
