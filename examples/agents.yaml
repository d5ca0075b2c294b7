# yaml-language-server: $schema=../docs/config.schema.json
# For the registry, which publishes the policy, and for gateways, which alone read the tokens.
agents:
  assistant:
    allow: ["*"]
    token: "${GATEWAY_TOKEN}"
metricsToken: "${METRICS_TOKEN}"
