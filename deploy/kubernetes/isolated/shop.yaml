# A server in a pod of its own, which has neither Redis's URL nor the key. Copy this for each server that you don't
# trust, and give the config `shop: {url: "http://shop:8000/mcp"}`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  selector:
    matchLabels: {app: mcp-server, server: shop}
  template:
    metadata:
      # Not `app: toolq`, which Redis's policy admits.
      labels: {app: mcp-server, server: shop}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: server
          image: shop-server:1.0 # yours, serving Streamable HTTP
          ports: [{name: mcp, containerPort: 8000}]
          readinessProbe:
            tcpSocket: {port: mcp}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 512Mi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {sizeLimit: 512Mi}}
---
apiVersion: v1
kind: Service
metadata:
  name: shop
spec:
  selector: {app: mcp-server, server: shop}
  ports: [{port: 8000, targetPort: mcp}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shop
spec:
  podSelector:
    matchLabels: {app: mcp-server, server: shop}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: toolq, part: worker, server: shop}
      ports: [{port: 8000}]
  # For no network at all, remove `egress` and keep it in `policyTypes`.
  egress:
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
          podSelector:
            matchLabels: {k8s-app: kube-dns}
      ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    # HTTPS to public addresses. Narrow it to those of the server's own API if you can.
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
      ports: [{port: 443}]
