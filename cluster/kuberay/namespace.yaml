# Apply this first. It and the two files beside it are for KubeRay 1.7; see docs/deploy.md.
apiVersion: v1
kind: Namespace
metadata:
  name: fairray
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# Ray's token does not guard the ports that torch opens between workers, so other pods are kept out.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: fairray, namespace: fairray}
spec:
  podSelector:
    matchLabels: &ours {app.kubernetes.io/part-of: fairray}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {matchLabels: *ours}
    # The operator asks the Jobs server how a RayJob is doing.
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports: [{port: 8265}]
