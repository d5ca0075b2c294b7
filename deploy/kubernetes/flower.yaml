apiVersion: apps/v1
kind: Deployment
metadata:
  name: flower
spec:
  replicas: 1
  selector:
    matchLabels: {app: toolq, part: flower}
  template:
    metadata:
      labels: {app: toolq, part: flower}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # Flower would take the Service's FLOWER_PORT for a setting
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: flower
          image: toolq:0.2.0
          command: [toolq, flower, --host, 0.0.0.0, --port, "5555"]
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: toolq, key: REDIS_PASSWORD}}
            - name: TOOLQ_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@redis:6379/0
            - name: POSTGRES_PASSWORD
              valueFrom: {secretKeyRef: {name: toolq, key: POSTGRES_PASSWORD}}
            - name: TOOLQ_HISTORY_URL
              value: postgresql://toolq:$(POSTGRES_PASSWORD)@postgres:5432/toolq
            - name: FLOWER_PASSWORD
              valueFrom: {secretKeyRef: {name: toolq, key: FLOWER_PASSWORD}}
            - name: FLOWER_BASIC_AUTH
              value: admin:$(FLOWER_PASSWORD)
          ports: [{name: http, containerPort: 5555}]
          startupProbe:
            httpGet: {path: /healthcheck, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthcheck, port: http}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: flower
spec:
  selector: {app: toolq, part: flower}
  ports: [{name: http, port: 5555, targetPort: http}]
