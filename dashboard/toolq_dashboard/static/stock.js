// Runs on Flower's own pages. It says when they are out of date or incomplete, and marks tools' own errors.

import { h, show } from "./dom.js";
import { read } from "./urls.js";

const REFRESH_MS = 2000;

const notice = (tone, text) => h(`div.alert.alert-${tone}.rounded-0.border-0.small.mb-0.px-4.py-2`, text);

function describe({ outage, leftOut, dropped, hasLostCalls }) {
  const gaps = [
    leftOut &&
      "Past flower.eventsPerSecond, workers send Flower every failure and a sample of the successes: " +
        `Tasks leaves out up to ${leftOut.toLocaleString()} so far.`,
    dropped && `Flower fell behind and dropped ${dropped.toLocaleString()} events, failures too.`,
    hasLostCalls && "Tasks lacks some of the calls that ended while Flower was cut off from Redis.",
  ].filter(Boolean);
  return [
    outage && notice("danger", `Redis doesn't answer, so this page is out of date. ${outage}`),
    gaps.length > 0 && notice("info", `${gaps.join(" ")} The other tabs, toolq's metrics and the audit are exact.`),
  ];
}

async function refresh() {
  const { content, message } = await read("data/notices");
  show(document.getElementById("notices"), content ? describe(content) : notice("danger", message));
  setTimeout(refresh, REFRESH_MS);
}

$("#tasks-table").on("draw.dt", ({ target }) => {
  for (const badge of target.querySelectorAll(".badge")) {
    if (badge.textContent === "TOOL ERROR") badge.classList.replace("text-bg-secondary", "text-bg-danger");
  }
});

$("#workers-table").on("xhr.dt", (_event, _settings, reply) => {
  if (!reply) return;
  const count = reply.data.reduce((sum, worker) => sum + (worker["tool-errors"] ?? 0), 0);
  show(document.getElementById("workers-tool-errors"), count > 0 && `${count.toLocaleString()} with a tool error`);
});

// Flower's own handler acts at once, so this one runs before it.
document
  .getElementById("worker-shutdown")
  ?.addEventListener("click", (event) => confirm("Shut this worker down?") || event.stopImmediatePropagation(), {
    capture: true,
  });

void refresh();
