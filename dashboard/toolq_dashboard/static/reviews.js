// What a dialog shows before an action on a call. Each review is made from the call as it is when the dialog opens.
// It has a `request` only if the action may go ahead, and that holds what ties the action to what was shown.

import { h } from "./dom.js";
import { alert, badge, callLink, command, isScript, notShown, payload } from "./widgets.js";

export const subjectOf = (call) =>
  `${call.tool}${call.agent ? ` for ${call.agent}` : ""}${call.user ? ` (user ${call.user})` : ""}`;

function details(call, effect) {
  const late = call.lateResult;
  const lateResult = call.hasLateResult && [
    h("h3", "Late result"),
    h("p.mb-1", call.message, " ", late?.isError && badge("tool error", "danger")),
    late?.content ? payload(late.content, call) : notShown("results", call),
  ];
  const script = call.parent && [
    h("h3", "Script"),
    h("p.mb-1", "It is a step of the script ", callLink(call.parent), "."),
    call.parentScript && payload(call.parentScript, { id: call.parent }),
  ];
  return [
    h("p", "Call ", callLink(call.id), ` ${effect}`),
    call.heldReason && [h("h3", "Why it was held"), h("p", call.heldReason)],
    h("h3", "Arguments"),
    call.arguments ? payload(call.arguments, call) : notShown("arguments", call),
    lateResult,
    script,
  ];
}

const tooLate = (call) => ({ content: alert("warning", "Call ", callLink(call.id), ` is ${call.state} already.`) });

function approve(call) {
  if (call.state !== "held") return tooLate(call);
  if (call.arguments && !call.arguments.isCut) {
    return {
      content: details(call, "runs with exactly these arguments."),
      request: { digest: call.heldDigest },
      takesReason: true,
    };
  }
  const why = call.arguments ? "are too long to show whole" : "aren't shown here";
  const advice = [`Its arguments ${why}, so it can't be approved here. Run `, command(`approve ${call.id}`), "."];
  return { content: [alert("warning", advice), details(call, "goes on waiting.")] };
}

function deny(call) {
  if (call.state !== "held") return tooLate(call);
  const content = details(call, "fails, and its agent is told the reason.");
  return { content, request: { digest: call.heldDigest }, takesReason: true };
}

function cancel(call) {
  if (call.finished) return tooLate(call);
  const stopped = isScript(call)
    ? "is stopped, and so are its open steps. Those that have run aren't undone."
    : "is stopped. Its server is told, but may have acted already.";
  const effect = call.mayHaveRun ? stopped : "won't run.";
  return { content: details(call, effect), request: {}, label: "Stop the call", isRisky: true };
}

function retry(call) {
  if (!call.hasLateResult) {
    const content = details(call, `${call.mayHaveRun ? "may have run" : "didn't run"}. This makes it again.`);
    return { content, request: {} };
  }
  return {
    content: [
      alert("danger", "Its tool has run already. A retry runs it a second time."),
      details(call, "is made again."),
    ],
    request: { despiteLateResult: true },
    label: "Run it a second time",
    isRisky: true,
  };
}

function dismiss(call) {
  return { content: details(call, "isn't run again, and no longer waits for anyone."), request: {}, takesReason: true };
}

export const REVIEWS = { approve, deny, cancel, retry, dismiss };
