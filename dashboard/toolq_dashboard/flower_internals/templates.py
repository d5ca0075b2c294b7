"""Loads Flower's templates and toolq's. Flower's have no blocks to extend, so they are edited as they load."""

import re
from pathlib import Path

from tornado.template import Loader, Template

_OWN = Path(__file__).parents[1] / "templates"

# For each of Flower's templates, patterns and their replacements.
_EDITS = {
    "base.html": [(r"(<script[^\n]*datatables.*?timezone.*?</script>)", r"{% block table_scripts %}\1{% end %}")],
    "navbar.html": [
        (r"\A(.*?)</ul>", r'\1{% include "fleet_links.html" %}</ul>'),
        (r"\Z", '{% include "notices.html" %}'),
    ],
    # Of Celery's controls, only a shutdown applies to toolq's workers. The config has their limits.
    "worker.html": [
        (r"{% if not read_only %}", "{% if False %}"),
        (r'<li class="nav-item" role="presentation"><a class="nav-link" id="worker-tab-limits".*?</li>', ""),
        (r'<div class="tab-pane fade" id="tab-limits".*<!-- end limits tab -->', ""),
        (r"</header>", '{% include "shutdown_button.html" %}</header>'),
    ],
    "workers.html": [(r'(id="workers-succeeded">.*?</p>)', r'\1{% include "tool_errors_count.html" %}')],
    "tasks.html": [(r"</nav>", '{% include "tool_errors_link.html" %}</nav>')],
}


class Templates(Loader):
    def _create_template(self, name: str) -> Template:
        if (own := _OWN / name).exists():
            return Template(own.read_bytes(), name=name, loader=self)
        source = Path(self.root, name).read_text(encoding="utf-8")
        for pattern, replacement in _EDITS.get(name, ()):
            source, count = re.subn(pattern, replacement, source, flags=re.DOTALL)
            assert count, f"Flower's {name} has changed, and nothing matches {pattern}"
        return Template(source, name=name, loader=self)
