apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app: toolq, part: gateway}
  template:
    metadata:
      labels: {app: toolq, part: gateway}
    spec:
      terminationGracePeriodSeconds: 40 # preStop, and 30 s for open requests
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: gateway
          image: toolq:0.2.0
          command: [toolq, gateway, /etc/toolq/agents.yaml, --host, 0.0.0.0, --port, "8720"]
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: toolq, key: REDIS_PASSWORD}}
            - name: TOOLQ_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@redis:6379/0
            - name: TOOLQ_SECRET_KEY
              valueFrom: {secretKeyRef: {name: toolq, key: TOOLQ_SECRET_KEY, optional: true}}
            - name: GATEWAY_TOKEN
              valueFrom: {secretKeyRef: {name: toolq, key: GATEWAY_TOKEN}}
            - name: METRICS_TOKEN
              valueFrom: {secretKeyRef: {name: toolq, key: METRICS_TOKEN}}
          ports: [{name: http, containerPort: 8720}]
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          lifecycle:
            preStop:
              # It goes on listening until the Service has stopped sending to it.
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 250m, memory: 128Mi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: config, mountPath: /etc/toolq, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: toolq}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: {app: toolq, part: gateway}
  ports: [{name: http, port: 8720, targetPort: http}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: toolq, part: gateway}
