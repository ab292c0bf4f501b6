# The daemons have no key, so only the router and Prometheus may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lockstep-daemon
spec:
  podSelector:
    matchLabels: {app: lockstep-daemon}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: lockstep-router}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - port: http
