# The metric comes from Prometheus, through the adapter's rule in docs/deployment.md.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: lockstep-daemon
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: lockstep-daemon}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: "vllm:num_requests_waiting"}
        target: {type: AverageValue, averageValue: "4"}
  behavior:
    # A new pod takes minutes to help, and the queue is long until then.
    scaleUp:
      policies: [{type: Pods, value: 2, periodSeconds: 120}]
    # An empty queue does not tell how many pods are spare, so they leave one at a time.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
