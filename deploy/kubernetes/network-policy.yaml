# No pod takes a connection, but for the three exceptions below. Workers and the registry only call out, and Flower is
# reached by `kubectl port-forward`.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: toolq-closed
spec:
  podSelector:
    matchLabels: {app: toolq}
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: toolq-redis
spec:
  podSelector:
    matchLabels: {app: toolq, part: redis}
  policyTypes: [Ingress]
  ingress:
    # Add the pods that use toolq.Client or Celery.
    - from:
        - podSelector:
            matchLabels: {app: toolq}
      ports: [{port: 6379}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: toolq-gateway
spec:
  podSelector:
    matchLabels: {app: toolq, part: gateway}
  policyTypes: [Ingress]
  ingress:
    # From anywhere: agents, Prometheus and KEDA each bring a token.
    - ports: [{port: 8720}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: toolq-postgres
spec:
  podSelector:
    matchLabels: {app: toolq, part: postgres}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: toolq, part: registry}
        - podSelector:
            matchLabels: {app: toolq, part: flower}
      ports: [{port: 5432}]
