// The page of a skill: who gets it, its files, and the other skills of its name.

import { audienceOf, skillTable } from "./catalog.js";
import { h, show } from "./dom.js";
import { keepCurrent, subject } from "./live.js";
import { skillPath } from "./urls.js";
import { alert, count, empty, facts, note, pager, panel, viewButton } from "./widgets.js";

const place = document.getElementById("skill");

function render({ skill, versions, files, path, content }) {
  const about = facts({
    Description: skill.description,
    "Given to": audienceOf(skill),
    Source: skill.source,
    Layer: skill.scope ?? "global",
    Rank: skill.rank,
    Hidden: [!skill.modelInvocable && "from models", !skill.userInvocable && "from prompts"].filter(Boolean).join(", "),
    Files: files.map((file) =>
      h("div", viewButton(file.path, { file: file.path }), h("span.fleet-note", ` ${count(file.bytes)} bytes`)),
    ),
  });
  const text = content && [h("pre.detail-code.fleet-whole", content.text), content.isCut && note("Cut short.")];
  show(
    place,
    panel(skill.name, about),
    panel(`The file ${path}`, text ? h("div.fleet-body", text) : empty("This file isn't text.")),
    versions.total > 1 && panel("All skills of this name", [skillTable(versions.items), pager("versions", versions)]),
  );
  return skill.warnings.map((warning) => alert("warning", warning));
}

keepCurrent(`data/${skillPath(subject)}`, render, () => show(place));
