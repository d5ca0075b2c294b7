# The history. For a managed database, leave this file out, and change TOOLQ_HISTORY_URL in the registry and in Flower.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: postgres
spec:
  serviceName: postgres
  replicas: 1 # calls go on without it
  selector:
    matchLabels: {app: toolq, part: postgres}
  template:
    metadata:
      labels: {app: toolq, part: postgres}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 999, fsGroup: 999, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: postgres
          image: postgres:17
          command: [docker-entrypoint.sh, postgres]
          env:
            - name: POSTGRES_USER
              value: toolq
            - name: POSTGRES_PASSWORD
              valueFrom: {secretKeyRef: {name: toolq, key: POSTGRES_PASSWORD}}
            - name: PGDATA # a folder inside the volume, since it must own it
              value: /var/lib/postgresql/data/toolq
          ports: [{name: postgres, containerPort: 5432}]
          readinessProbe:
            exec: {command: [pg_isready, --username, toolq]}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 512Mi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
            - {name: socket, mountPath: /var/run/postgresql}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: socket, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi} # history.maxBytes, and room for the write-ahead log
---
apiVersion: v1
kind: Service
metadata:
  name: postgres
spec:
  selector: {app: toolq, part: postgres}
  ports: [{name: postgres, port: 5432, targetPort: postgres}]
