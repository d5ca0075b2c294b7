# yaml-language-server: $schema=../docs/config.schema.json
# toolq's own settings, beside an untouched mcp.json: toolq up examples/mcp.json examples/extras.yaml
mcpServers:
  git:
    tools:
      git_commit: {toolCallTimeoutMs: 120000}
  words:
    python: plugins.words
plugins:
  - use: plugins.mask_secrets:setup
