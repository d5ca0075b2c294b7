// Buttons that act on the fleet. Each asks for confirmation, since a refresh may move a row just before the click.

import { h, show, visible } from "./dom.js";
import { REVIEWS, subjectOf } from "./reviews.js";
import { callPath, fleetUrl, href, read } from "./urls.js";
import { alert, withLinks } from "./widgets.js";

const TIMEOUT_MS = 60_000;
const GOOD_NEWS_MS = 6000;
const MOST_TOASTS = 3;

const page = document.getElementById("fleet");
const [dialog, question, consequence, reason, proceed, close] = [
  "confirm",
  "question",
  "consequence",
  "reason",
  "proceed",
  "close",
].map((id) => document.getElementById(id));

let current; // the offer that the dialog is about

/** `effect` says what will happen. Without it, the request is about a call, and the dialog shows that call. */
export function actionButton(label, tone, request, subject, effect) {
  const offer = JSON.stringify({ label, request: { action: label.toLowerCase(), ...request }, subject, effect });
  const attributes = { type: "button", "data-offer": offer, "aria-label": `${label} ${subject}` };
  return !("readOnly" in page.dataset) && h(`button.btn.btn-sm.btn-${tone}`, attributes, label);
}

export function pauseButton(kind, name, isPaused) {
  const [label, tone, effect] = isPaused
    ? ["Resume", "primary", "Its waiting calls start to run."]
    : ["Pause", "outline-secondary", "Running calls go on. Others wait until you resume it."];
  return actionButton(label, tone, { kind, name }, name, effect);
}

export function callButtons(call, actions) {
  const looks = {
    approve: ["Approve", "primary"],
    deny: ["Deny", "outline-danger"],
    cancel: [call.state === "running" ? "Terminate" : "Cancel", "outline-danger"],
    retry: ["Retry", call.hasLateResult ? "outline-danger" : "primary"],
    dismiss: ["Dismiss", "outline-secondary"],
  };
  const buttons = actions.map((action) => actionButton(...looks[action], { action, id: call.id }, subjectOf(call)));
  return h("div.fleet-buttons", buttons);
}

export async function ask(offer, onDone) {
  const { label, subject, effect } = offer;
  current = offer;
  question.textContent = visible(`${label} ${subject}?`);
  reason.value = "";
  offerToProceed({ content: h("p", effect ?? "Reading the call…") });
  close.onclick = () => dialog.close();
  dialog.showModal();
  const review = effect ? { content: h("p", effect), request: {} } : await reviewOf(offer.request);
  if (current !== offer) return; // the operator has opened another meanwhile
  offerToProceed({ label, ...review });
  dialog.onsubmit = async (event) => {
    event.preventDefault();
    proceed.disabled = true;
    const outcome = await send({ ...offer.request, ...review.request, ...(reason.value && { reason: reason.value }) });
    if (current === offer) dialog.close();
    if (outcome.newCall) location.assign(href(callPath(outcome.newCall)));
    toast(outcome);
    onDone();
  };
}

async function reviewOf({ action, id }) {
  const { content, message } = await read(`data/reviews/${encodeURIComponent(id)}`);
  return content ? REVIEWS[action](content) : { content: alert("danger", message) };
}

/** Without a `request`, the operator can only close the dialog. */
function offerToProceed({ content, request, label, isRisky, takesReason }) {
  show(consequence, content);
  reason.hidden = !request || !takesReason;
  proceed.hidden = proceed.disabled = !request;
  proceed.textContent = label;
  proceed.className = `btn btn-${isRisky ? "danger" : "primary"}`;
}

async function send(request) {
  const unknown = (cause) => ({ tone: "warning", message: `It isn't known whether that was done: ${cause}.` });
  try {
    const response = await fetch(fleetUrl("action"), {
      method: "POST",
      headers: { "Content-Type": "application/json", "X-XSRFToken": page.dataset.token },
      body: JSON.stringify(request),
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    const reply = await response.json().catch(() => null);
    if (reply && response.ok) return { ...reply, tone: reply.isInForce ? "success" : "warning" };
    if (reply?.message) return { ...reply, tone: reply.mayBeDone ? "warning" : "danger" };
    // A proxy may have given up on a request that Flower went on with.
    if (response.ok || response.status >= 500) return unknown(`the answer was ${response.status}`);
    return { tone: "danger", message: `Nothing was done: Flower refused with ${response.status}. Reload the page.` };
  } catch {
    return unknown("Flower didn't answer");
  }
}

/** Anything but a success stays until the operator closes it. */
function toast({ message, tone }) {
  const container = document.getElementById("toast-container");
  const closing = { type: "button", "data-bs-dismiss": "toast", "aria-label": "Close" };
  const closeButton = h(`button.btn-close.me-2.m-auto${tone === "warning" ? "" : ".btn-close-white"}`, closing);
  const element = h(
    `div.toast.show.border-0.text-bg-${tone}`,
    { role: tone === "success" ? "status" : "alert" },
    h("div.d-flex", h("div.toast-body", withLinks(message)), closeButton),
  );
  container.append(element);
  if (container.children.length > MOST_TOASTS) container.firstElementChild.remove();
  if (tone === "success") setTimeout(() => element.remove(), GOOD_NEWS_MS);
}
