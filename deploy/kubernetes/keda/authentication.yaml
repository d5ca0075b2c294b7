apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: toolq-metrics
spec:
  secretTargetRef:
    - {parameter: token, name: toolq, key: METRICS_TOKEN}
