# Running pods apply a change by themselves, once the kubelet has updated the mount.
apiVersion: v1
kind: ConfigMap
metadata:
  name: toolq
data:
  mcp.json: |
    {
      "mcpServers": {
        "time": {"command": "mcp-server-time", "args": ["--local-timezone", "UTC"]},
        "git": {"command": "mcp-server-git"}
      }
    }
  agents.yaml: |
    agents:
      assistant:
        allow: ["*"]
        token: "${GATEWAY_TOKEN}"
    metricsToken: "${METRICS_TOKEN}"
