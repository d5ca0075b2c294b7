// The servers panel. It shows which servers are failing, why, and which calls failed.

import { actionButton, pauseButton } from "./actions.js";
import { charts } from "./charts.js";
import { h } from "./dom.js";
import {
  agentCell,
  ago,
  badge,
  buttonsCell,
  callCell,
  command,
  count,
  duration,
  empty,
  link,
  name,
  note,
  pager,
  rest,
  table,
  viewButton,
  withLinks,
} from "./widgets.js";

const HEADINGS = ["Server", "State", "Replicas", "Backlog", "Oldest wait", "Rate", "Errors", "Mean run time", ""];
const TONES = { connected: "success", idle: "success", connecting: "warning", draining: "warning" };

const stateBadge = (state) => badge(state.replace("_", " "), TONES[state] ?? "danger");

/** `opened` maps a server's name to whether the operator has opened or closed its details. */
export function serversPanel({ servers, now }, opened) {
  if (!servers.all) return empty("No servers yet. Start ", command("worker CONFIG"), ".");
  if (!servers.total) return empty("No server matches.");
  const bodies = servers.items.map((server) => {
    const isOpen = opened.get(server.name) ?? server.isTroubled;
    const details = isOpen && h("tr.fleet-details", h("td", { colspan: HEADINGS.length }, detailsOf(server, now)));
    return h(
      `tbody${server.isTroubled ? ".fleet-troubled" : ""}`,
      { "data-key": server.name },
      row(server, isOpen),
      details,
    );
  });
  return [table(HEADINGS, bodies), pager("servers", servers)];
}

function row(server, isOpen) {
  const { replicas } = server;
  const toggle = { type: "button", "data-server": server.name, "aria-expanded": isOpen };
  const effect = "Each worker finishes its running calls, and then connects afresh.";
  const restart =
    replicas.total > 0 && actionButton("Restart", "outline-secondary", { server: server.name }, server.name, effect);
  return h(
    "tr",
    h("td", h("button.fleet-toggle", toggle, name(server.name))),
    h(
      "td",
      h(
        "span.fleet-badges",
        stateBadge(server.state),
        server.isUp && server.isTroubled && badge("errors", "danger"),
        server.isPaused && badge("paused", "warning"),
        server.withheld > 0 && h("a", { href: "#pins" }, badge(`${count(server.withheld)} withheld`, "warning")),
        server.warnings.length > 0 && badge("warning", "warning"),
      ),
    ),
    h("td.text-nowrap", `${replicas.ready} of ${replicas.total}`),
    h("td.fleet-backlog", count(server.queued)),
    h("td.text-nowrap", server.queued ? duration(server.oldestWaitMs) : "–"),
    charts(server.steps),
    buttonsCell(h("div.fleet-buttons", restart, pauseButton("server", server.name, server.isPaused))),
  );
}

function detailsOf(server, now) {
  const { replicas, failures } = server;
  const why = h(
    "div",
    h("h3", "Last error"),
    server.lastError ? h("p.fleet-error", server.lastError) : note("None from its connections."),
    server.warnings.map((warning) => h("p.text-warning-emphasis", warning)),
    h("h3", "Stderr"),
    server.stderr.length ? h("pre.detail-code", server.stderr.join("\n")) : note("Nothing."),
    h("h3", "Replicas"),
    replicas.total ? replicas.items.map((each) => replicaLine(each, server, now)) : note("No worker hosts it."),
    rest(replicas, command("status")),
  );
  const touched = h(
    "div",
    h("h3", `Failed calls: ${count(server.errors)} of ${count(server.calls)}`),
    failures.items.length
      ? h(
          "div.fleet-failures",
          h(
            "table",
            h(
              "tbody",
              failures.items.map((call) => failureRow(call, now)),
            ),
          ),
        )
      : note(server.errors ? "They were refused, or their records are gone. See toolq audit." : "None."),
    h(
      "p.d-flex.flex-wrap.column-gap-3.mb-0",
      failures.hasMore && viewButton("Show more", { allFailuresOf: server.name }),
      link("calls", { server: server.name }, "All its calls"),
      server.toolErrors > 0 &&
        link("calls", { server: server.name, "tool-errors": "on" }, `Tool errors: ${count(server.toolErrors)}`),
    ),
  );
  return h("div.fleet-columns", why, touched);
}

function replicaLine(replica, server, now) {
  const facts = [
    replica.connections > 0 && `connections: ${replica.connections}`,
    replica.sessions > 0 && `sessions: ${replica.sessions}`,
    replica.attempt > 0 && `attempt ${replica.attempt}`,
    replica.nextRetry > now + 1 && `next in ${duration((replica.nextRetry - now) * 1000)}`,
    replica.lastError !== server.lastError && replica.lastError,
  ];
  const said = h("span.text-body-secondary", facts.filter(Boolean).join(" · "));
  return h("p.mb-1", stateBadge(replica.state), " ", replica.worker, " ", said);
}

function failureRow(call, now) {
  const cause = h("td", h("strong", call.code), " ", withLinks(call.message));
  return h("tr", { "data-key": call.id }, callCell(call), agentCell(call), cause, h("td", ago(call.finished, now)));
}
