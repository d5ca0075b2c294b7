# For Zensical. `make docs` stages the pages, and then builds the site.
site_name: toolq
docs_dir: build/pages
use_directory_urls: false # so that the pages also open from a folder
extra_css: [site.css]

theme:
  font: false # no requests to other hosts
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [client, core]
          options:
            extensions: ["docs/stage_site.py:FencedExamples"]
            preload_modules: [toolq_core]
            docstring_section_style: list
            heading_level: 3
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Overview: index.md
  - tutorial.md
  - comparison.md
  - Guides:
      - guides/connect.md
      - guides/oauth.md
      - guides/approvals.md
      - guides/production.md
      - guides/scale-out.md
      - guides/backup.md
      - guides/incident.md
  - Concepts: [architecture.md, guarantees.md, glossary.md, performance.md]
  - Calling tools: [clients.md, api.md, http.md, frameworks.md, gateway.md, scripts.md, search.md, skills.md]
  - Servers: [config.md, reshaping.md, oauth.md, sandbox.md, extending.md]
  - Access: [security.md, rules.md, approvals.md, users.md]
  - Running a fleet:
      - operations.md
      - history.md
      - flower.md
      - metrics.md
      - webhooks.md
      - storage.md
      - backup.md
      - scaling.md
      - cluster.md
      - deployment.md
  - Contributing: source/CONTRIBUTING.md
