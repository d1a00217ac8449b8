# The metric comes from Prometheus through an adapter for the custom metrics API, such as prometheus-adapter.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tokenloft
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: tokenloft}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: tokenloft_queued_requests}
        target: {type: AverageValue, averageValue: "8"}
  behavior:  # a replica takes minutes to load, and the queue is empty whenever there are enough
    scaleUp:
      stabilizationWindowSeconds: 60
      policies:
        - {type: Pods, value: 2, periodSeconds: 180}
    scaleDown:
      stabilizationWindowSeconds: 900
      policies:
        - {type: Pods, value: 1, periodSeconds: 600}
