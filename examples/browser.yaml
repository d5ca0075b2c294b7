# yaml-language-server: $schema=../docs/config.schema.json
# A browser of its own for each session. It needs Chromium, and `npm install --global @playwright/mcp`.
#
#   export CHROMIUM=$(command -v chromium)
#   toolq up examples/browser.yaml
#   toolq call mcp__browser__browser_navigate url=https://example.com --session mine
#   toolq call mcp__browser__browser_snapshot --session mine
mcpServers:
  browser:
    command: playwright-mcp # it keeps snapshots in .playwright-mcp/ beside this file
    # Without --isolated, the sessions would share one profile on disk. As root, Chromium also needs --no-sandbox.
    args: [--headless, --isolated, --executable-path, "${CHROMIUM:-/usr/bin/chromium}"]
    sessions: {max: 4, idleMs: 300000}
