apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: redis
spec:
  serviceName: redis
  replicas: 1
  selector:
    matchLabels: {app: toolq, part: redis}
  template:
    metadata:
      labels: {app: toolq, part: redis}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 999, fsGroup: 999, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: redis
          image: redis:8
          command:
            - redis-server
            - --appendonly
            - "yes"
            - --maxmemory-policy
            - noeviction
            - --requirepass
            - $(REDISCLI_AUTH)
          workingDir: /data
          env:
            - name: REDISCLI_AUTH
              valueFrom: {secretKeyRef: {name: toolq, key: REDIS_PASSWORD}}
          ports: [{name: redis, containerPort: 6379}]
          readinessProbe:
            exec: {command: [redis-cli, -e, ping]}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            # Not PING, which fails for as long as the AOF takes to load.
            tcpSocket: {port: redis}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 2Gi} # twice retention.maxBytes
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
# Not headless: its address then outlives the pod, and no client waits for DNS after a restart.
apiVersion: v1
kind: Service
metadata:
  name: redis
spec:
  selector: {app: toolq, part: redis}
  ports: [{name: redis, port: 6379, targetPort: redis}]
