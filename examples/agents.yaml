# yaml-language-server: $schema=../docs/config.schema.json
# One agent, with a token: what a gateway needs to listen beyond loopback.
agents:
  assistant:
    allow: ["*"]
    token: "${GATEWAY_TOKEN}"
