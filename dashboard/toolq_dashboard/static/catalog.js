// The panels that list the published tools and skills.

import { h } from "./dom.js";
import { skillPath } from "./urls.js";
import { badge, command, empty, link, name, note, pager, rest, table } from "./widgets.js";

const RISK_TONES = { read: "success", write: "warning" };

export function toolsPanel({ tools }) {
  if (!tools.all) return empty("No tools are published yet.");
  if (!tools.total) return empty("No tool matches.");
  return [
    table(["Tool", "Risk", "Description and schema"], h("tbody", tools.items.map(toolRow))),
    pager("tools", tools),
  ];
}

function toolRow(tool) {
  const schema = [
    h("pre.detail-code", tool.schema.text),
    tool.schema.isCut && note("Cut short. See ", command("tools --json"), "."),
  ];
  return h(
    "tr",
    { "data-key": tool.name },
    h("td", h("span.fleet-badges", name(tool.name), tool.isWithheld && badge("withheld", "warning"))),
    h("td", riskOf(tool)),
    h("td.fleet-wide", tool.description, h("details", h("summary", "Schema"), schema)),
  );
}

/** A guess gets no colour: `read` is only what is left when no word in a tool's name suggests more. */
function riskOf({ risk, riskSource, repeatable }) {
  const [label, source] =
    riskSource === "guess"
      ? [h("span.badge.fleet-guess", `${risk}?`), "a guess from its words"]
      : [badge(risk, RISK_TONES[risk] ?? "danger"), `by ${riskSource}`];
  return h("span.fleet-badges", label, h("span.fleet-note", `${source}${repeatable ? ", repeatable" : ""}`));
}

export function skillsPanel({ skills }) {
  const problems = [
    skills.problems.items.map((problem) => h("p.fleet-footer.text-warning-emphasis", problem)),
    rest(skills.problems, command("skills list")),
  ];
  if (!skills.all) return [empty("No skills are published."), problems];
  if (!skills.total) return [empty("No skill matches."), problems];
  return [skillTable(skills.items), pager("skills", skills), problems];
}

export function audienceOf({ shadowedBy, givenTo }) {
  return shadowedBy ? [badge("shadowed", "secondary"), ` by the one from ${shadowedBy}`] : givenTo;
}

export function skillTable(skills) {
  const rows = skills.map((skill) => {
    const version = { source: skill.source, ...(skill.scope && { scope: skill.scope }) };
    return h(
      `tr${skill.shadowedBy ? ".fleet-shadowed" : ""}`,
      h("td", link(skillPath(skill.name), version, name(skill.name))),
      h("td.fleet-agent", audienceOf(skill)),
      h("td.fleet-agent", skill.source),
      h("td.fleet-wide", skill.description),
    );
  });
  return table(["Skill", "Given to", "Source", "Description"], h("tbody", rows));
}
