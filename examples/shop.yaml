# yaml-language-server: $schema=../docs/config.schema.json
# For resume.py.
mcpServers:
  shop:
    python: plugins.shop
