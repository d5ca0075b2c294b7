// The page of one call: what has happened to it, and what an operator can do about it.

import { callButtons } from "./actions.js";
import { h, show } from "./dom.js";
import { keepCurrent, subject } from "./live.js";
import { callPath, href } from "./urls.js";
import {
  alert,
  callCell,
  callLink,
  clock,
  duration,
  facts,
  link,
  name,
  note,
  notShown,
  panel,
  payload,
  stateBadges,
  table,
  withLinks,
} from "./widgets.js";

const place = document.getElementById("call");

const words = (event) => event.replace(/^call_/, "").replaceAll("_", " ");
const filter = (field, value) => value && link("calls", { [field]: value }, value);

function about(call) {
  return facts({
    Id: h("code.user-select-all", call.id),
    State: [
      stateBadges(call),
      call.isError && " The call completed, and its tool reported a failure.",
      call.state === "waiting" && " It waits for its steps, and no worker has it meanwhile.",
    ],
    Error: call.code && [h("strong", call.code), " ", withLinks(call.message)],
    Agent: filter("agent", call.agent) ?? "no name",
    User: filter("user", call.user),
    Server: filter("server", call.server),
    "Step of": call.parent && callLink(call.parent),
    Expires: call.heldUntil && clock(call.heldUntil),
    "Why held": call.heldReason,
    "Decided by": call.decidedBy,
    "Dismissed by": call.dismissedBy,
    "Retry of": call.retryOf && callLink(call.retryOf),
    "Retried as": call.retriedAs && callLink(call.retriedAs),
    "Same key as": call.sameAs && callLink(call.sameAs),
  });
}

/** `setting` is the one that lets pages show this kind of payload. */
function payloadPanel(title, setting, call, content) {
  const missing =
    call.shown?.[setting] === false
      ? notShown(setting, call)
      : note(call.shown ? "Not kept, or too large to show." : "Not shown while Redis is down.");
  return panel(title, h("div.fleet-body", content ?? missing));
}

function resultOf(result, call) {
  if (!result?.text) return result && payload(result.json, call);
  return [payload(result.text, call), h("details", h("summary", "As JSON"), payload(result.json, call))];
}

function timeline(call) {
  const rows = call.timeline.map(({ time, event, by, note }) =>
    h(
      "tr",
      h("td", name(words(event))),
      h("td.text-nowrap", clock(time)),
      h("td.text-nowrap", duration(time - call.created)),
      h("td.fleet-agent", by),
      h("td.fleet-agent", note && withLinks(note)),
    ),
  );
  return panel("Timeline", table(["Event", "Time", "After", "By", "Note"], h("tbody", rows)));
}

function attempts(call) {
  const rows = call.attempts.map(({ worker, started, ended, outcome }) =>
    h(
      "tr",
      h("td", name(worker ?? "unknown")),
      h("td.text-nowrap", clock(started)),
      h("td.text-nowrap", ended && duration(ended - started)),
      h("td", outcome === "completed" && call.isError ? "tool error" : words(outcome)),
    ),
  );
  return rows.length > 0 && panel("Attempts", table(["Worker", "Started", "Ran for", "Outcome"], h("tbody", rows)));
}

function steps(call) {
  const rows = call.steps.map((step) =>
    h(
      "tr",
      { "data-key": step.id },
      callCell(step),
      h("td", stateBadges(step)),
      h("td.text-nowrap", duration(Math.max(0, step.created - call.created))),
      h("td.text-nowrap", step.finished && duration(step.finished - step.created)),
      h("td", step.code),
    ),
  );
  return rows.length > 0 && panel("Steps", table(["Call", "State", "Made after", "Took", "Error"], h("tbody", rows)));
}

function render(call) {
  if (call.id !== subject) location.replace(href(callPath(call.id))); // a prefix may not stay unique
  show(
    place,
    panel(call.tool, about(call), callButtons(call, call.actions)),
    call.state === "completed" && payloadPanel("Result", "results", call, resultOf(call.result, call)),
    call.hasLateResult && payloadPanel("Late result", "results", call, resultOf(call.lateResult, call)),
    call.script
      ? payloadPanel("Script", "arguments", call, payload(call.script, call))
      : payloadPanel("Arguments", "arguments", call, call.arguments && payload(call.arguments, call)),
    steps(call),
    timeline(call),
    attempts(call),
  );
  return [
    call.code &&
      call.shown &&
      !call.isInRedis &&
      alert("info", "Redis has no record of this call, so it can't be retried."),
    call.warnings.map((warning) => alert("warning", warning)),
  ];
}

keepCurrent(`data/${callPath(subject)}`, render, () => show(place));
