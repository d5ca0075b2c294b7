# It alone publishes the policy, so it gets agents.yaml. It needs none of the tokens.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: registry
spec:
  replicas: 1 # calls go on without it
  minReadySeconds: 15 # its probe passes while any registry leads, even the one that it replaces
  selector:
    matchLabels: {app: toolq, part: registry}
  template:
    metadata:
      labels: {app: toolq, part: registry}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: registry
          image: toolq:0.2.0
          command: [toolq, registry, /etc/toolq/mcp.json, /etc/toolq/agents.yaml]
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: toolq, key: REDIS_PASSWORD}}
            - name: TOOLQ_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@redis:6379/0
            - name: POSTGRES_PASSWORD
              valueFrom: {secretKeyRef: {name: toolq, key: POSTGRES_PASSWORD}}
            - name: TOOLQ_HISTORY_URL
              value: postgresql://toolq:$(POSTGRES_PASSWORD)@postgres:5432/toolq
          startupProbe:
            exec: {command: [toolq, health, registry]}
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 24
          livenessProbe:
            # It passes while Redis is away: the registry reconnects by itself.
            exec: {command: [sh, -c, "toolq health registry || ! toolq status >/dev/null"]}
            periodSeconds: 60
            timeoutSeconds: 30
          resources:
            requests: {cpu: 100m, memory: 192Mi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: config, mountPath: /etc/toolq, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: toolq}}
        - {name: tmp, emptyDir: {}}
