apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker-time
spec:
  # No `replicas`, so that applying this again doesn't undo what KEDA has set.
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {app: toolq, part: worker, server: time}
  template:
    metadata:
      labels: {app: toolq, part: worker, server: time}
    spec:
      terminationGracePeriodSeconds: 50 # drainTimeoutMs, and time to hand on what is left
      shareProcessNamespace: true # so that the pod's first process reaps a server's orphans
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: worker
          image: toolq:0.2.0
          command: [toolq, worker, /etc/toolq/mcp.json, --server, time]
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: toolq, key: REDIS_PASSWORD}}
            - name: TOOLQ_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@redis:6379/0
          startupProbe:
            exec: {command: [toolq, health, worker]}
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 24
          livenessProbe:
            # It passes while Redis is away: a restart then would interrupt calls that can still finish.
            exec: {command: [sh, -c, "toolq health worker || ! toolq status >/dev/null"]}
            periodSeconds: 60
            timeoutSeconds: 30
          resources:
            requests: {cpu: 250m, memory: 256Mi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: config, mountPath: /etc/toolq, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: toolq}}
        - {name: tmp, emptyDir: {}}
